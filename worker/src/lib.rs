//! evalq's worker: it claims trials, runs the model and its tools, scores the result and stores it.
//!
//! Each layer imports only those below it: `engine`, `trial`, `python`, `solvers`, `tools`, `scorers`, `context`,
//! `install`, `output`.
//!
//! To add your own in Rust, implement [`Solver`], [`DeferredTool`] and [`Tool`], or [`Scorer`], and put it in a
//! [`Registry`]. [`TestTrial`] runs it in a unit test.

mod context;
mod engine;
pub mod install;
mod output;
pub mod python;
mod scorers;
mod solvers;
mod tools;
mod trial;

pub use async_trait::async_trait;
pub use evalq_models as models;
pub use evalq_sandbox as sandboxes;

pub use self::context::{
    Blobs, Clock, Disposition, Prompt, Scorer, TestTrial, TrialContext, TrialError, reopen, single,
};
pub use self::engine::{CHECKPOINT_INTERVAL, Worker, WorkerOptions, preflight};
pub use self::solvers::Solver;
pub use self::tools::{Call, DeferredTool, Tool, Toolbox, answer, mistake};
pub use self::trial::Registry;
