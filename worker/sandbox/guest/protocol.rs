//! What the worker and the guest say to each other. Both compile this file.
//!
//! Every frame is `(call id, message)`. The worker opens a call, and the guest answers with any number of
//! `Data` and one `Done` or `Failed`. The guest never speaks first.

use std::path::PathBuf;

use super::wire::{Wire, wire};

/// The most data in one frame.
pub const CHUNK: usize = 128 << 10;
/// The longest frame that the guest reads: a command with its stdin and files, or one folder's listing.
pub const MAX_REQUEST: usize = 256 << 20;
/// A tmpfs for files that last as long as one command. No snapshot covers it.
pub const SCRATCH: &str = "/dev/.evalq-run";
/// Only commands with a private folder keep this capability, which is of next to no use in itself. The kernel lets no
/// process follow the `/proc` links of one that has a capability which it lacks, even if both are root.
pub const BADGE: (&str, u32) = ("CAP_LEASE", 28);
pub const HOST_OUT_OF_MEMORY: &str = "the host ran out of memory and killed a process";
/// Tells the guest that its stdout is a socket that carries both directions.
pub const DUPLEX_FLAG: &str = "--duplex";

wire! {
    enum Request {
        /// The first call.
        0 => Start(setup: Setup),
        /// Answered by the frame of an `Output`, as data.
        1 => Run(run: Run),
        /// Followed by an archive, as data. With paths, only what is under them is taken.
        /// Entries with no owner go to the user, by default the sandbox's.
        2 => Unpack(only: Option<Vec<PathBuf>>, user: Option<String>),
        /// Answered by an archive, as data, and whether it is exact.
        3 => Snapshot,
        /// Answered by the file's first bytes, and whether it is a regular file.
        4 => Read(path: PathBuf, max: u64),
        /// Answered by whether any process but the guest is alive.
        5 => Background,
        /// Answered by a port.
        6 => Listen,
        /// Answered by `Ack` once someone connects to the port. Then each side sends data, waiting for an `Ack`
        /// after every frame so that a slow connection cannot block the channel.
        /// Empty data is the client's end of file.
        7 => Accept(port: u32),
        8 => Data(bytes: Vec<u8>),
        9 => Ack,
        /// Kills the call's command, or abandons its upload or connection.
        10 => Cancel,
        /// Answered by the frame of a `CpuSample`, as data.
        11 => CpuSample,
    }
}

wire! {
    enum Reply {
        0 => Data(bytes: Vec<u8>),
        1 => Ack,
        2 => Done(value: u32),
        3 => Failed(failure: Failure),
    }
}

wire! {
    enum Failure {
        0 => Broken(why: String),
        1 => Refused(why: String),
        2 => Infrastructure(why: String),
    }
}

wire! {
    /// Times are totals in microseconds, from any starting point.
    struct CpuSample {
        at: u64,
        /// Threads that are running or waiting to, without the guest's.
        runnable: u32,
        used: u64,
        used_on_host: u64,
    }
}

wire! {
    #[derive(Default)]
    struct Setup {
        /// Written before anything counts as a change.
        files: Vec<(PathBuf, String)>,
        env: Vec<(String, String)>,
        workdir: PathBuf,
        user: String,
        /// No other user can be switched to.
        single_user: bool,
        needs_shell: bool,
        /// The limits that the guest has to keep, because nothing outside it does.
        memory: Option<u64>,
        processes: Option<u64>,
        disk: Option<u64>,
        /// The first that matches a packet decides where it may go.
        rules: Vec<RoutingRule>,
    }
}

wire! {
    struct RoutingRule {
        is_allowed: bool,
        /// The destination, as an IPv4 network.
        address: u32,
        prefix_length: u32,
        /// For these two, 0 matches any.
        protocol: u32,
        port: u32,
    }
}

wire! {
    struct Run {
        launch: Launch,
        env: Vec<(String, String)>,
        stdin: Vec<u8>,
        user: Option<String>,
        max_output: u64,
        attachment: Option<(String, Vec<u8>)>,
        /// A path, and the folder that it leads to for this command alone.
        private_folder: Option<(PathBuf, PathBuf)>,
    }
}

wire! {
    enum Launch {
        0 => Shell(text: String, login: bool),
        1 => Script(name: String, content: Vec<u8>),
        2 => Words(words: Vec<String>),
    }
}

wire! {
    /// How a command ended, and what it printed.
    struct Output {
        stdout: Captured,
        stderr: Captured,
        exit: Exit,
    }
}

wire! {
    /// One stream of a command.
    #[derive(Default)]
    struct Captured {
        head: Vec<u8>,
        tail: Vec<u8>,
        /// The bytes that were dropped between the head and the tail.
        omitted: u64,
    }
}

wire! {
    enum Exit {
        /// 128 + n for signal n.
        0 => Code(code: i32),
        1 => TimedOut,
        2 => NotStarted(why: String),
    }
}

impl Output {
    pub fn silent(exit: Exit) -> Self {
        Self { stdout: Captured::default(), stderr: Captured::default(), exit }
    }
}

wire! {
    /// An archive is a series of these frames, with parents before their children.
    /// Snapshots are stored, so a change here or below needs a new snapshot version.
    enum Record {
        0 => Entry(entry: Entry),
        /// Part of the last file. What no part covers is a hole.
        1 => Part(offset: u64, bytes: Vec<u8>),
        2 => End,
    }
}

wire! {
    struct Entry {
        path: PathBuf,
        kind: Kind,
        mode: u32,
        /// User and group.
        owner: Option<(u32, u32)>,
        /// Seconds and nanoseconds.
        modified: (i64, u32),
    }
}

wire! {
    enum Kind {
        /// Whatever else the folder holds is removed, which is how deletions travel.
        0 => Folder(names: Vec<PathBuf>),
        1 => File(size: u64, has_other_names: bool),
        2 => Symlink(target: PathBuf),
        3 => HardLink(original: PathBuf),
        4 => Fifo,
        /// Made if it is missing. One that is there keeps its content, owner and mode.
        5 => AnyFolder,
    }
}
