//! evalq's worker: it claims trials, runs the model and its tools, scores the result and stores it.
//!
//! To add a tool or a scorer in Rust, implement [`DeferredTool`] and [`Tool`], or [`Scorer`], and put it in a
//! [`Registry`].

mod engine;
mod registry;
pub mod scorers;
mod setback;
pub mod tools;
mod trial;

pub use async_trait::async_trait;
pub use evalq_models as models;
pub use evalq_sandbox as sandboxes;

pub use self::engine::{Worker, WorkerOptions, preflight};
pub use self::registry::Registry;
pub use self::scorers::Scorer;
pub use self::setback::Setback;
pub use self::tools::{DeferredTool, Tool};
pub use self::trial::Trial;
