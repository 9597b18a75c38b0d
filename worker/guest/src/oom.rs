//! Tells from a memory cgroup's counters whose shortage of memory has killed a process.

use std::fs::read_to_string;
use std::path::Path;

/// The kernel charges a cgroup several pages at a time, so one may be full this far below its limit.
const LARGEST_CHARGE: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OomCause {
    /// The cgroup had reached its own limit.
    Own,
    Host,
}

/// All are 0 where there is no cgroup.
#[derive(Clone, Copy, Default)]
pub struct OomCounters {
    kills: u64,
    limit_hits: u64,
}

impl OomCounters {
    /// Takes the counters of a cgroup of either version, if a process was killed since the last time.
    pub fn update(&mut self, cgroup: &Path) -> Option<OomCause> {
        let count = |file: &str, key: &str| {
            let text = read_to_string(cgroup.join(file)).unwrap_or_default();
            text.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok()).unwrap_or(0)
        };
        let kills = count("memory.events", "oom_kill ") + count("memory.oom_control", "oom_kill ");
        if kills == self.kills {
            return None;
        }
        let limit_hits =
            count("memory.events", "oom ") + count("memory.failcnt", "") + count("memory.memsw.failcnt", "");
        let before = std::mem::replace(self, Self { kills, limit_hits });
        // In version 1, recent kernels do not count hits of the limit on memory and swap together. Its peak still shows.
        let (peak, limit) = (count("memory.memsw.max_usage_in_bytes", ""), count("memory.memsw.limit_in_bytes", ""));
        let has_uncounted_hits = limit_hits == 0 && peak > limit.saturating_sub(LARGEST_CHARGE);
        Some(if before.limit_hits != limit_hits || has_uncounted_hits { OomCause::Own } else { OomCause::Host })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_is_the_hosts_unless_the_container_has_reached_its_limit() {
        for version in [1, 2] {
            let (cgroup, mut counters) = (tempfile::tempdir().unwrap(), OomCounters::default());
            let write = |file, text: String| std::fs::write(cgroup.path().join(file), text).unwrap();
            let after = |(kills, limit_hits)| {
                if version == 1 {
                    write("memory.oom_control", format!("oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n"));
                    write("memory.memsw.failcnt", format!("{limit_hits}\n"));
                } else {
                    write("memory.events", format!("max 99\noom {limit_hits}\noom_kill {kills}\noom_group_kill 0\n"));
                }
                counters.update(cgroup.path())
            };
            assert_eq!(
                [(0, 0), (1, 5), (2, 5), (2, 5)].map(after),
                [None, Some(OomCause::Own), Some(OomCause::Host), None]
            );
        }
    }

    #[test]
    fn the_peak_decides_where_the_kernel_counts_no_hits() {
        for (peak, cause) in [(32 << 20, OomCause::Own), (20 << 20, OomCause::Host)] {
            let cgroup = tempfile::tempdir().unwrap();
            let write = |file, text: String| std::fs::write(cgroup.path().join(file), text).unwrap();
            write("memory.oom_control", "oom_kill 1\n".into());
            write("memory.memsw.limit_in_bytes", format!("{}\n", 32 << 20));
            write("memory.memsw.max_usage_in_bytes", format!("{peak}\n"));
            assert_eq!(OomCounters::default().update(cgroup.path()), Some(cause));
        }
    }
}
