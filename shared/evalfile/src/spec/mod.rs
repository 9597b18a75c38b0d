//! The eval file. These types have the file's own shape, so an eval is sent as it was written.
//!
//! `eval` has the top level and `dataset` the rows' settings. The parts that a plan keeps are in [`evalq_core::plan`].
//! The other files read and check one; start at `validation`.

mod checks;
mod collector;
mod conform;
mod dataset;
mod document;
mod eval;
mod places;
mod scalars;
mod shape;
mod shorthand;
mod source;
#[cfg(test)]
mod tests;
mod uses;
mod validation;

pub use self::dataset::*;
pub use self::document::{Format, MAX_NESTING};
pub use self::eval::*;
pub use self::places::Places;
pub use self::source::MAX_FILE_BYTES;
pub(crate) use self::source::Source;
pub(crate) use self::uses::{AssetUse, FileUse, TemplateSource, TemplateUse, Uses};
pub use self::validation::*;
