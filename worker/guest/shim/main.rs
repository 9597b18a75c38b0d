//! The shim: does for a native sandbox what takes a process of its own. See [`evalq_guest::shim`].
//!
//! It runs as root, of the host or of a user namespace that the worker has put it in.
//!
//! It holds the overlay in its own mount namespace so that no mount is ever left, and it outlives a killed worker to
//! remove the rest.

#![cfg_attr(not(target_os = "linux"), no_main)]
#![cfg(target_os = "linux")]

mod bridge;
mod cgroups;
mod container;
mod overlay;
mod unpack;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;

use evalq_guest::shim::{Job, MAX_JOB};
use evalq_guest::wire::read_frame;

/// Why a job failed, and the exit code that says so.
struct Failure(u8, String);

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self(1, error.to_string())
    }
}

/// Names what was being done when an error came.
fn while_trying<E: Into<io::Error>>(action: &str) -> impl Fn(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {action}: {error}"))
    }
}

fn main() -> ExitCode {
    match work() {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(code, why)) => {
            let _ = writeln!(io::stderr(), "{why}");
            code.into()
        }
    }
}

fn work() -> Result<(), Failure> {
    // Or the worker's would decide the modes of the folders that a layer or a mount implies.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    match read_frame(&mut input, MAX_JOB)? {
        Job::Unpack(folder, kind) => Ok(write!(io::stdout(), "{}", unpack::unpack(input, &folder, kind)?)?),
        Job::Run(container) => container::run(&container, &input),
    }
}
