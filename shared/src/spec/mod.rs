//! The eval file. These types have the file's own shape, so an eval is stored and sent as it was written.
//!
//! `eval` has the top level, and `dataset`, `conversation`, `sandbox`, `tools` and `scorers` the parts. The other files
//! read and check one; start at `validation`.

mod checks;
mod conform;
mod conversation;
mod dataset;
mod document;
mod eval;
mod findings;
mod places;
mod rules;
mod sandbox;
mod scalars;
mod scorers;
mod shape;
mod shorthand;
mod source;
#[cfg(test)]
mod tests;
mod tools;
mod uses;
mod validation;

pub use self::conversation::*;
pub use self::dataset::*;
pub use self::document::{Format, MAX_NESTING};
pub use self::eval::*;
pub use self::places::Places;
pub use self::sandbox::*;
pub use self::scorers::*;
pub use self::source::MAX_FILE_BYTES;
pub(crate) use self::source::Source;
pub use self::tools::*;
pub(crate) use self::uses::{FileUse, TemplateSource, TemplateUse, Uses, Wanted};
pub use self::validation::*;

/// Jinja over the TaskState.
pub type Template = String;
/// A Jinja expression over the TaskState, without braces.
pub type Expression = String;
pub type Seconds = f64;
