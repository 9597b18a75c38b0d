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

/// The container's memory cgroup, in either version.
pub fn memory_cgroup() -> &'static Path {
    static VERSION_1: LazyLock<bool> = LazyLock::new(|| Path::new("/sys/fs/cgroup/memory").exists());
    Path::new(if *VERSION_1 { "/sys/fs/cgroup/memory" } else { "/sys/fs/cgroup" })
}

/// By the guest and by the processes that have ended, to pipes too. It is 0 where the kernel does not count.
pub fn bytes_written() -> u64 {
    let counts = read_to_string("/proc/self/io").unwrap_or_default();
    counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok()).unwrap_or(0)
}
