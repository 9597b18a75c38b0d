//! Sandboxes, on any backend. Each runs the same guest program as its first process, and everything after the
//! start goes through it. A backend only starts the guest, says why it ended and removes what is left.
//!
//! Dependencies run one way: `sandboxes` → `sandbox` → `backends`, `filter` → `resources` → `guest` → `error`.

mod backends;
mod command;
mod copies;
mod error;
mod filter;
mod guest;
mod network;
mod resources;
mod sandbox;
mod sandboxes;
mod secrets;
mod services;
mod setuid;
mod terminal;

pub use evalq_guest::protocol::{Captured, Exit, Output};

pub use self::backends::bubblewrap::{NOBODY, system_mounts};
pub use self::command::{Command, DEFAULT_MAX_OUTPUT, DEFAULT_TIMEOUT, NO_TIMEOUT, Program, fits_in_a_variable};
pub use self::error::SandboxError;
pub use self::filter::Refusals;
pub use self::guest::archive::{Content, Snapshot};
pub use self::resources::cpu::CpuWait;
pub use self::resources::memory::MemoryAccount;
pub use self::sandbox::Sandbox;
pub use self::sandboxes::Sandboxes;
pub use self::secrets::Secrets;
pub use self::terminal::WindowSize;
