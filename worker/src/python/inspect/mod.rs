//! Inspect tasks, which run in the real `inspect_ai`. The hosts' side is the Python package's `_inspect`.

mod callbacks;
mod hosts;
mod image;
mod metrics;
mod runner;

pub use self::hosts::{Hosts, Question};
pub use self::image::start_in_image;
pub use self::runner::Runner;
