//! The sandbox's processes, as `/proc` shows them.

use std::collections::HashMap;
use std::fs;

use crate::sys;

pub struct Process {
    pub pid: i32,
    group: i32,
    session: i32,
    threads: u64,
}

/// Every live process but the guest.
pub fn all() -> impl Iterator<Item = Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|&pid| pid != 1).filter_map(inspect)
}

pub fn any() -> bool {
    all().next().is_some()
}

fn inspect(pid: i32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let threads = fields.get(17)?.parse().ok()?;
    let is_dead = matches!(fields[0], "Z" | "X") && threads <= 1;
    (!is_dead).then_some(Process { pid, group: fields[2].parse().ok()?, session: fields[3].parse().ok()?, threads })
}

/// Kills a command's process group, and the groups that `timeout` or job control made beside it.
pub fn kill_session(session: i32) {
    sys::kill_now(-session);
    all().filter(|process| process.session == session).for_each(|process| sys::kill_now(-process.group));
}

/// The session that takes up most of the process limit.
pub fn largest_session() -> Option<i32> {
    let mut sizes = HashMap::<i32, u64>::new();
    all().for_each(|process| *sizes.entry(process.session).or_default() += process.threads);
    sizes.into_iter().max_by_key(|&(_, size)| size).map(|(session, _)| session)
}

impl Process {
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
