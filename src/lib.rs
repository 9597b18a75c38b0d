//! evalq's command line: arguments and wiring.
//!
//! It is a library so that a binary of your own can add solvers, tools and scorers written in Rust. Such a binary is a
//! whole evalq, and serves as CLI, coordinator and worker:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     evalq::main(evalq::Registry::default() /* .tool("name", MyTool) */)
//! }
//! ```

mod app;
mod cli;
mod client;
mod commands;
mod display;
mod embedded;
mod exit;
mod signals;

use std::process::ExitCode;

use clap::Parser;
pub use evalq_core::events::{Event, ModelCall, Role};
pub use evalq_core::plan::Limits;
pub use evalq_core::sample::TaskState;
pub use evalq_core::transcript::{Image, Message, Reply, Stop, ToolCall, ToolDefinition, ToolKind, ToolResult};
pub use evalq_core::trial::{EndedBy, Score, Scores};
pub use evalq_worker::models::ModelError;
pub use evalq_worker::{
    Call, Clock, DeferredTool, Prompt, Registry, Scorer, Solver, TestTrial, Tool, Toolbox, TrialContext, TrialError,
    answer, async_trait, mistake, sandboxes, single,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::cli::Cli;
use self::exit::Failure;

/// Runs the command that this process was started with.
pub fn main(registry: Registry) -> ExitCode {
    let cli = Cli::parse();
    // Each model call in flight holds a connection, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let outcome = tokio::runtime::Runtime::new().map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(commands::execute(cli, registry));
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|failure| display::report(&failure)).into()
}
