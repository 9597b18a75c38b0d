//! A command to run in a sandbox.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use evalq_guest::protocol::{Launch, Run};
use smart_default::SmartDefault;

#[derive(Clone, Debug)]
pub enum Program {
    /// Run by `bash -c`, or `sh -c` where there is no bash.
    Shell(String),
    LoginShell(String),
    /// A program and its arguments, with no shell.
    Words(Vec<String>),
    /// Run by its `#!` line, from a file that no later command or snapshot can find.
    Script {
        name: String,
        content: Bytes,
    },
}

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);
pub const NO_TIMEOUT: Duration = Duration::from_secs(10_000_000);
pub const DEFAULT_MAX_OUTPUT: usize = 16 << 10;

#[derive(Clone, Debug, SmartDefault)]
pub struct Command {
    #[default(Program::Shell(String::new()))]
    pub program: Program,
    pub env: Vec<(String, String)>,
    pub stdin: Bytes,
    pub user: Option<String>,
    /// The container to run in, if not the main one.
    pub service: Option<String>,
    #[default(DEFAULT_TIMEOUT)]
    pub timeout: Duration,
    /// The bytes to keep of each stream: half from its head, half from its tail.
    #[default(DEFAULT_MAX_OUTPUT)]
    pub max_output: usize,
    /// A variable, and the content of the file that it names while the command runs.
    pub attachment: Option<(String, Bytes)>,
    /// Set by [`crate::Sandbox::make_output_folder`].
    pub private_folder: Option<(PathBuf, PathBuf)>,
}

/// Linux takes 128 KiB in one variable, with its name, `=` and a NUL.
pub fn fits_in_a_variable((name, value): &(String, String)) -> bool {
    name.len() + value.len() + 2 <= 128 << 10
}

impl Command {
    pub fn new(program: Program) -> Self {
        Self { program, ..Self::default() }
    }
}

impl From<Command> for Run {
    fn from(command: Command) -> Self {
        Self {
            launch: match command.program {
                Program::Shell(text) => Launch::Shell(text, false),
                Program::LoginShell(text) => Launch::Shell(text, true),
                Program::Words(words) => Launch::Words(words),
                Program::Script { name, content } => Launch::Script(name, content.into()),
            },
            env: command.env,
            stdin: command.stdin.into(),
            user: command.user,
            max_output: command.max_output as u64,
            attachment: command.attachment.map(|(variable, content)| (variable, content.into())),
            private_folder: command.private_folder.map(|(link, folder)| (link.into(), folder.into())),
        }
    }
}
