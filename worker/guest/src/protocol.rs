//! What the worker and the guest say to each other.
//!
//! Every frame is `(call id, message)`. The worker opens a call, and the guest answers with any number of
//! `Data` and one `Done` or `Failed`. The guest speaks first only about its network.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::network::{NetworkSetup, Traffic};
use crate::pod::PodSetup;
use crate::wire::WirePath;

/// The most data in one frame.
pub const CHUNK: usize = 128 << 10;
/// The longest frame that the guest reads: a command with its stdin and files, or one folder's listing.
pub const MAX_REQUEST: usize = 256 << 20;
/// The longest path in a `Listing`.
pub const MAX_LISTED_PATH: usize = 1024;
/// Docker's, for an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A tmpfs for files that last as long as one command. No snapshot covers it.
pub const SCRATCH: &str = "/dev/.evalq-run";
/// Only commands with a private folder keep this capability, which grants almost nothing else. The kernel lets no
/// process follow the `/proc` links of one that has a capability which it lacks, even if both are root.
pub const PRIVATE_FOLDER_CAPABILITY: &str = "CAP_LEASE";
/// The threads that the guest keeps, with the one for a network. They count as processes.
pub const GUEST_THREADS: u64 = 5;
pub const HOST_OUT_OF_MEMORY: &str = "the host ran out of memory and killed a process";
/// With a port after it, makes the program an interactive shell's terminal, and no guest.
pub const TERMINAL_FLAG: &str = "--terminal";
/// Tells the guest that its stdout is a socket that carries both directions.
pub const DUPLEX_FLAG: &str = "--duplex";

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Request {
    /// The first call.
    Start(Setup),
    /// Answered by the frame of an `Output`, as data.
    Run(Run),
    /// Followed by an archive, as data. With paths, only what is under them is taken.
    /// Entries with no owner go to the named user, by default the sandbox's.
    Unpack(Option<Vec<WirePath>>, Option<String>),
    /// Answered by an archive, as data, and whether it is exact.
    Snapshot,
    /// Answered by the file's first bytes, up to this many, and whether it is a regular file.
    Read(WirePath, u64),
    /// Answered by the frame of a folder's `Listing`, as data. It looks at so many names at most, the nearest first.
    List(WirePath, u32),
    /// Answered by whether any process but the guest is alive.
    Background,
    /// Answered by a port.
    Listen,
    /// Answered by `Ack` once someone connects to the port. Then each side sends data, waiting for an `Ack`
    /// after every frame so that a slow connection cannot block the channel.
    /// Empty data is the client's end of file.
    Accept(u32),
    Data(Vec<u8>),
    Ack,
    Traffic(Traffic),
    /// Kills the call's command, or abandons its upload or connection.
    Cancel,
    /// Answered by the frame of a `CpuSample`, as data.
    CpuSample,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Reply {
    Data(Vec<u8>),
    Ack,
    Done(u32),
    Failed(Failure),
    Traffic(Traffic),
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Failure {
    /// By the agent's doing.
    Broken(String),
    Refused(String),
    Infrastructure(String),
}

/// The regular files below a folder that are behind no new link.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Listing {
    /// Each one's path from that folder, and its size.
    pub files: Vec<(WirePath, u64)>,
    pub is_complete: bool,
}

/// Times are totals in microseconds, from any starting point.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct CpuSample {
    pub at: u64,
    /// Threads that are running or waiting to, without the guest's.
    pub runnable: u32,
    pub used: u64,
    pub used_on_host: u64,
}

#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Setup {
    /// Written before anything counts as a change.
    pub files: Vec<(WirePath, String)>,
    pub env: Vec<(String, String)>,
    pub workdir: WirePath,
    pub user: String,
    /// No other user can be switched to.
    pub single_user: bool,
    pub needs_shell: bool,
    /// The limits that the guest has to keep, because nothing outside it does.
    pub memory: Option<u64>,
    pub processes: Option<u64>,
    /// The same without the guest's threads, where no limit of the kernel's counts this container alone.
    pub watched_processes: Option<u64>,
    pub disk: Option<u64>,
    /// With this, what is sent to the outside goes to the worker.
    pub network: Option<NetworkSetup>,
    pub pod: Option<PodSetup>,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Run {
    pub launch: Launch,
    pub env: Vec<(String, String)>,
    pub stdin: Vec<u8>,
    pub user: Option<String>,
    pub max_output: u64,
    pub attachment: Option<(String, Vec<u8>)>,
    /// A path, and the folder that it leads to for this command alone.
    pub private_folder: Option<(WirePath, WirePath)>,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Launch {
    /// The text, and whether the shell is a login shell.
    Shell(String, bool),
    /// The file's name and content.
    Script(String, Vec<u8>),
    Words(Vec<String>),
}

/// How a command ended, and what it printed.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Output {
    pub stdout: Captured,
    pub stderr: Captured,
    pub exit: Exit,
}

/// One stream of a command.
#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Captured {
    pub head: Vec<u8>,
    pub tail: Vec<u8>,
    /// The bytes that were dropped between the head and the tail.
    pub omitted: u64,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Exit {
    /// 128 + n for signal n.
    Code(i32),
    TimedOut,
    NotStarted(String),
}

impl Output {
    pub fn silent(exit: Exit) -> Self {
        Self { stdout: Captured::default(), stderr: Captured::default(), exit }
    }
}
