//! Reads and checks an eval file, its datasets and Harbor tasks, and compiles them to a plan. Also reads the settings.

pub mod agents;
pub mod dataset;
mod harbor;
pub mod inspect;
pub mod json_schema;
pub mod limits;
mod literal;
pub mod options;
pub mod settings;
pub mod spec;
pub mod submission;
mod task_source;
pub mod template;
mod text;
pub mod trajectory;
