//! The limits that the guest keeps by watching: disk with an image, total memory without, and processes in a pod.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::FileType;

use crate::folder::open_regular;
use crate::processes;
use crate::sandbox::Sandbox;
use crate::sys::{self};

const PERIOD: Duration = Duration::from_millis(200);
/// Others can free space as fast as this sandbox takes it, so a busy sandbox is also measured this often.
const RECOUNT: Duration = Duration::from_secs(15);
/// What any entry costs, so that empty files count too.
const ENTRY_BYTES: u64 = 256;

pub struct DiskWatch {
    estimate: Mutex<Estimate>,
    overrun: AtomicBool,
}

/// Measuring takes a walk, so it waits until the host's disk has shrunk enough, or the commands have written enough,
/// for the limit to be in doubt.
struct Estimate {
    at_most: u64,
    host_free: u64,
    written: u64,
    recount_at: Instant,
}

#[derive(PartialEq)]
pub enum Recount {
    WhenDue,
    /// For callers that someone is waiting on.
    IfPossiblyOverLimit,
}

impl DiskWatch {
    pub fn new() -> Self {
        let estimate =
            Estimate { at_most: 0, host_free: sys::free_space(), written: 0, recount_at: Instant::now() + RECOUNT };
        Self { estimate: Mutex::new(estimate), overrun: AtomicBool::new(false) }
    }

    /// True once for each time that the limit was passed.
    pub fn take_overrun(&self) -> bool {
        self.overrun.swap(false, Ordering::SeqCst)
    }
}

pub fn watch(sandbox: &Sandbox) {
    loop {
        std::thread::sleep(PERIOD);
        if processes::any() {
            sandbox.setup.memory.into_iter().for_each(check_memory);
            sandbox.setup.watched_processes.into_iter().for_each(check_processes);
            check_disk(sandbox, Recount::WhenDue);
        }
    }
}

/// Kills the largest processes until the rest fit, as the kernel would in a cgroup.
fn check_memory(limit: u64) {
    if processes::all().map(|process| process.resident_bytes()).sum::<u64>() <= limit {
        return;
    }
    let sizes = processes::all().map(|process| (process.proportional_bytes(), process.pid));
    shed_largest(sizes.collect(), limit, sys::kill_now);
}

/// Kills the largest session if the rest then fit, and else every process.
fn check_processes(limit: u64) {
    let sizes = processes::session_sizes();
    let total: u64 = sizes.values().sum();
    match sizes.into_iter().max_by_key(|&(_, size)| size) {
        _ if total <= limit => {}
        Some((session, size)) if total - size <= limit => processes::kill_session(session),
        _ => sys::kill_now(-1),
    }
}

/// Past the limit, kills every process and empties the largest files, so that the rest can still be scored.
pub fn check_disk(sandbox: &Sandbox, recount: Recount) {
    let (Some(limit), Ok(mut estimate)) = (sandbox.setup.disk, sandbox.disk.estimate.lock()) else { return };
    let (began, host_free, written) = (Instant::now(), sys::free_space(), crate::usage::bytes_written());
    estimate.at_most += estimate.host_free.saturating_sub(host_free).max(written.saturating_sub(estimate.written));
    (estimate.host_free, estimate.written) = (host_free, written);
    if estimate.at_most <= limit && (recount == Recount::IfPossiblyOverLimit || began < estimate.recount_at) {
        return;
    }
    estimate.at_most = 0;
    measure(sandbox, |bytes, _| estimate.at_most += bytes);
    estimate.recount_at = Instant::now() + RECOUNT.max(began.elapsed() * 20);
    if estimate.at_most > limit {
        sandbox.disk.overrun.store(true, Ordering::SeqCst);
        sys::kill_now(-1);
        let mut files = Vec::new();
        measure(sandbox, |bytes, path| files.push((bytes, path.to_path_buf())));
        shed_largest(files, limit / 10 * 9, |path: PathBuf| {
            drop(open_regular(&path, File::options().write(true).truncate(true)));
        });
    }
}

fn measure(sandbox: &Sandbox, mut count: impl FnMut(u64, &Path)) {
    // A walk that fails has still counted what it saw.
    let _ = sandbox.baseline.changes(&mut |change| {
        let names = if change.stat.kind == FileType::RegularFile { change.stat.links.max(1) } else { 1 };
        count(ENTRY_BYTES + change.stat.bytes_on_disk / u64::from(names), change.path);
        Ok(())
    });
}

fn shed_largest<T>(mut sizes: Vec<(u64, T)>, limit: u64, mut shed: impl FnMut(T)) {
    sizes.sort_by_key(|&(size, _)| size);
    let mut total = 0;
    for (size, item) in sizes {
        total += size;
        if total > limit {
            shed(item);
        }
    }
}
