//! The types that all of evalq shares: ids, events, samples, the plan and reports. Nothing here does I/O.

pub mod atif;
pub mod awake;
pub mod boilerplate;
pub mod calls;
pub mod checkpoint;
pub mod diagnostics;
pub mod events;
pub mod exact_json;
pub mod files;
pub mod flow;
pub mod inspect;
pub mod lane;
pub mod plan;
pub mod policy;
pub mod providers;
pub mod reading;
pub mod report;
pub mod runtime;
pub mod sample;
pub mod threads;
#[cfg(feature = "tls")]
pub mod tls;
pub mod transcript;
pub mod trial;
pub mod words;
