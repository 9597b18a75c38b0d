//! What the kernel reports about the sandbox's use of CPU and memory.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Instant;

use evalq_guest::protocol::CpuSample;

use crate::processes;

pub fn cpu_sample() -> CpuSample {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let micros_per_tick = 1_000_000 / rustix::param::clock_ticks_per_second();
    let (mut runnable, mut ticks) = (0, 0);
    for process in processes::with_guest_and_zombies() {
        runnable += if process.pid == 1 { 0 } else { process.runnable_threads() };
        ticks += process.cpu_ticks;
    }
    let used_on_host = host_ticks(&read_to_string("/proc/stat").unwrap_or_default()) * micros_per_tick;
    CpuSample { at: START.elapsed().as_micros() as u64, runnable, used: ticks * micros_per_tick, used_on_host }
}

/// User, nice, system, interrupt and stolen time.
fn host_ticks(stat: &str) -> u64 {
    let fields: Vec<_> = stat.split_whitespace().take(9).collect();
    [1, 2, 3, 6, 7, 8].into_iter().filter_map(|index| fields.get(index)?.parse::<u64>().ok()).sum()
}

/// The counters of the container's memory cgroup. All are 0 where there is none.
#[derive(Default)]
pub struct OomCounters {
    kills: u64,
    limit_hits: u64,
}

impl OomCounters {
    /// Whether a process was killed since the last call, although the container had not reached its own limit.
    pub fn host_has_killed(&mut self, cgroup: &Path) -> bool {
        let count = |file: &str, key: &str| {
            let text = read_to_string(cgroup.join(file)).unwrap_or_default();
            text.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok()).unwrap_or(0)
        };
        let kills = count("memory.events", "oom_kill ") + count("memory/memory.oom_control", "oom_kill ");
        if kills == self.kills {
            return false;
        }
        let limit_hits = count("memory.events", "oom ")
            + count("memory/memory.failcnt", "")
            + count("memory/memory.memsw.failcnt", "");
        std::mem::replace(self, Self { kills, limit_hits }).limit_hits == limit_hits
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_kill_is_the_hosts_unless_the_container_has_reached_its_limit() {
        for version in [1, 2] {
            let (cgroup, mut counters) = (tempfile::tempdir().unwrap(), OomCounters::default());
            let write = |file, text: String| fs::write(cgroup.path().join(file), text).unwrap();
            fs::create_dir(cgroup.path().join("memory")).unwrap();
            let mut after = |(kills, limit_hits)| {
                if version == 1 {
                    write("memory/memory.oom_control", format!("oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n"));
                    write("memory/memory.memsw.failcnt", format!("{limit_hits}\n"));
                } else {
                    write("memory.events", format!("max 99\noom {limit_hits}\noom_kill {kills}\noom_group_kill 0\n"));
                }
                counters.host_has_killed(cgroup.path())
            };
            assert_eq!([(0, 0), (1, 5), (2, 5), (2, 5)].map(&mut after), [false, false, true, false]);
        }
    }
}
