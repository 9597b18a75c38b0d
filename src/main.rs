//! The `evalq` binary.

fn main() -> std::process::ExitCode {
    evalq::main(evalq::Registry::default())
}
