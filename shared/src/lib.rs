//! What evalq's coordinator and worker have in common. They meet only through this crate.

pub mod number;

pub mod providers;

pub mod faults;

pub mod json_schema;

pub mod report;

pub mod sample;

pub mod spec;

pub mod template;

pub mod transcript;

pub mod trial;
