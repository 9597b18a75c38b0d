//! What one sandbox may use, and how sandboxes share a host's CPU and memory.

pub mod cpu;
pub mod host;
pub mod limits;
pub mod memory;
