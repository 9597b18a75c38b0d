//! A whole evalq with a solver, a tool and a scorer of its own, written in Rust.
//!
//! ```sh
//! cargo run --example custom_tool -- run examples/custom-tool/eval.yaml
//! cargo test --example custom_tool
//! ```

mod closeness;
mod double_check;
mod price_list;

use std::process::ExitCode;

use evalq::Registry;

fn main() -> ExitCode {
    evalq::main(
        Registry::default()
            .solver::<double_check::DoubleCheck>("double_check")
            .tool("price_list", price_list::PriceLists)
            .scorer_with_options::<closeness::Closeness>("closeness"),
    )
}
