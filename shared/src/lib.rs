//! What evalq's coordinator and worker have in common. They meet only through this crate.

pub mod awake;
pub mod counters;
pub mod dataset;
pub mod exact_json;
pub mod faults;
mod harbor;
pub mod json_schema;
pub mod lane;
pub mod plan;
pub mod policy;
pub mod providers;
pub mod queue;
pub mod reading;
pub mod report;
pub mod retry;
pub mod sample;
pub mod services;
pub mod settings;
pub mod spec;
pub mod store;
pub mod submission;
pub mod telemetry;
pub mod template;
pub mod tls;
pub mod transcript;
pub mod trial;
pub mod words;
