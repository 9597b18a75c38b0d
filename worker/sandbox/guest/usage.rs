//! What the kernel reports about the sandbox's use of CPU and memory.

use std::fs::read_to_string;
use std::sync::LazyLock;
use std::time::Instant;

use crate::processes;
use crate::protocol::CpuSample;

/// `/proc` counts CPU time in hundredths of a second.
const MICROS_PER_TICK: u64 = 10_000;

pub fn cpu_sample() -> CpuSample {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let (mut runnable, mut ticks) = (0, 0);
    for process in processes::with_guest_and_zombies() {
        runnable += if process.pid == 1 { 0 } else { process.runnable_threads() };
        ticks += process.cpu_ticks;
    }
    let used_on_host = host_ticks(&read_to_string("/proc/stat").unwrap_or_default()) * MICROS_PER_TICK;
    CpuSample { at: START.elapsed().as_micros() as u64, runnable, used: ticks * MICROS_PER_TICK, used_on_host }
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
    pub fn host_has_killed(&mut self) -> bool {
        let count = |file: &str, key: &str| {
            let text = read_to_string(format!("/sys/fs/cgroup/{file}")).unwrap_or_default();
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
