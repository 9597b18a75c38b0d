//! Users' Python, in long-lived processes that are called hosts.
//!
//! A [`Pool`] sends a [`Request`] to one of its hosts, and serves the callbacks that it makes from the trial. The wire
//! format is described in the Python package's `_host/rpc.py`.

mod callbacks;
mod confined;
mod cpu_wait;
mod functions;
mod host;
pub mod inspect;
mod interpreter;
mod journal;
mod launch;
pub(crate) mod metrics;
mod pool;
mod request;
#[cfg(test)]
mod tests;

pub use self::callbacks::{Access, CallbackError, Callbacks, parse};
pub use self::functions::check_functions;
pub(crate) use self::functions::{FunctionBlueprint, FunctionScorer, FunctionSolver, Functions};
pub use self::interpreter::Interpreter;
pub use self::launch::{Launch, Package, Process, Unconfined};
pub use self::pool::Pool;
pub use self::request::{Failure, Request};
