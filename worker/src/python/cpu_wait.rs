//! How long a host's main thread has been ready to run while other processes held the CPUs.

use std::fs;
use std::sync::OnceLock;
use std::time::Duration;

pub struct CpuWait {
    started: Option<u32>,
    python: OnceLock<Option<u32>>,
}

impl CpuWait {
    /// `started` is Python itself, or the bubblewrap around it.
    pub fn new(started: Option<u32>) -> Self {
        Self { started, python: OnceLock::new() }
    }

    /// Zero where the system does not say.
    pub fn total(&self) -> Duration {
        let read = || {
            let python = (*self.python.get_or_init(|| python_under(self.started?)))?;
            fs::read_to_string(format!("/proc/{python}/schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
        };
        Duration::from_nanos(read().unwrap_or(0))
    }
}

fn python_under(process: u32) -> Option<u32> {
    if fs::read_to_string(format!("/proc/{process}/comm")).ok()?.trim_end() != "bwrap" {
        return Some(process);
    }
    let parent_of = |id: &u32| {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
    };
    let mut processes = fs::read_dir("/proc").ok()?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    python_under(processes.find(|id| parent_of(id) == Some(process))?)
}
