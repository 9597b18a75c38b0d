//! What evalq's coordinator and worker have in common. They meet only through this crate.

pub mod dataset;

pub mod faults;

mod harbor;

pub mod json_schema;

pub mod number;

pub mod providers;

pub mod counters;

pub mod lane;

pub mod queue;

pub mod policy;

pub mod report;

pub mod retry;

pub mod sample;

pub mod spec;

pub mod submission;

pub mod telemetry;

pub mod template;

pub mod tls;

pub mod transcript;

pub mod trial;
