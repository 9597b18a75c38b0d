//! The sandbox's processes, as `/proc` shows them.

use std::collections::HashMap;
use std::fs;

use crate::sys;

pub struct Process {
    pub pid: i32,
    group: i32,
    session: i32,
    threads: u64,
    state: char,
    /// With that of the children that it has waited for.
    pub cpu_ticks: u64,
}

/// Every live process but the guest.
pub fn all() -> impl Iterator<Item = Process> {
    let is_alive = |process: &Process| !matches!(process.state, 'Z' | 'X') || process.threads > 1;
    listed("/proc").filter(|&pid| pid != 1).filter_map(|pid| inspect("/proc", pid)).filter(is_alive)
}

pub fn with_guest_and_zombies() -> impl Iterator<Item = Process> {
    listed("/proc").filter_map(|pid| inspect("/proc", pid))
}

fn listed(folder: &str) -> impl Iterator<Item = i32> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn any() -> bool {
    all().next().is_some()
}

fn inspect(folder: &str, pid: i32) -> Option<Process> {
    let stat = fs::read(format!("{folder}/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    Some(Process {
        pid,
        threads: fields.get(17)?.parse().ok()?,
        state: fields[0].parse().ok()?,
        group: fields[2].parse().ok()?,
        session: fields[3].parse().ok()?,
        cpu_ticks: fields[11..15].iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
    })
}

/// Kills a command's process group, and the groups that `timeout` or job control made beside it.
pub fn kill_session(session: i32) {
    sys::kill_now(-session);
    all().filter(|process| process.session == session).for_each(|process| sys::kill_now(-process.group));
}

/// The session that takes up most of the process limit.
pub fn largest_session() -> Option<i32> {
    session_sizes().into_iter().max_by_key(|&(_, size)| size).map(|(session, _)| session)
}

/// In threads.
pub fn session_sizes() -> HashMap<i32, u64> {
    let mut sizes = HashMap::new();
    all().for_each(|process| *sizes.entry(process.session).or_default() += process.threads);
    sizes
}

impl Process {
    pub fn runnable_threads(&self) -> u32 {
        if self.threads <= 1 {
            return u32::from(self.state == 'R');
        }
        let folder = format!("/proc/{}/task", self.pid);
        listed(&folder).filter_map(|id| inspect(&folder, id)).filter(|thread| thread.state == 'R').count() as u32
    }

    /// Quick, but counts memory that is shared with other processes in full.
    pub fn resident_bytes(&self) -> u64 {
        self.sum("status", &["RssAnon:", "RssShmem:"]).unwrap_or(0)
    }

    pub fn proportional_bytes(&self) -> u64 {
        self.sum("smaps_rollup", &["Pss_Anon:", "Pss_Shmem:"]).unwrap_or_else(|| self.resident_bytes())
    }

    fn sum(&self, file: &str, keys: &[&str]) -> Option<u64> {
        let text = fs::read(format!("/proc/{}/{file}", self.pid)).ok()?;
        let text = String::from_utf8_lossy(&text);
        let kibibytes =
            |key| text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
        keys.iter().map(|key| kibibytes(*key).map(|amount: u64| amount << 10)).sum()
    }
}
