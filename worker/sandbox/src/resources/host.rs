//! The CPU and memory of the machine that sandboxes run on.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub struct Resources {
    pub cores: f64,
    pub memory: u64,
    /// Whether this machine's own figures describe it.
    pub is_local: bool,
}

/// What this process and its children may use.
pub fn resources() -> Resources {
    static RESOURCES: LazyLock<Resources> = LazyLock::new(|| {
        let files =
            memory_cgroups().flat_map(|cgroup| ["memory.max", "memory.limit_in_bytes"].map(|name| cgroup.join(name)));
        let limits = files.filter_map(|file| read_to_string(file).ok()?.trim().parse().ok());
        let cores = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        Resources { cores, memory: limits.chain(total_memory()).min().unwrap_or(u64::MAX), is_local: true }
    });
    *RESOURCES
}

pub fn total_memory() -> Option<u64> {
    field("/proc/meminfo".as_ref(), "MemTotal:").map(|kibibytes| kibibytes << 10)
}

pub fn has_swap() -> bool {
    field("/proc/meminfo".as_ref(), "SwapTotal:").is_some_and(|kibibytes| kibibytes > 0)
}

pub fn available_memory() -> Option<u64> {
    field("/proc/meminfo".as_ref(), "MemAvailable:").map(|kibibytes| kibibytes << 10)
}

/// How many processes of this process's cgroup the kernel has killed for lack of memory.
pub fn oom_kills() -> u64 {
    static FILE: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let names = ["memory.events", "memory.oom_control"];
        memory_cgroups().flat_map(|cgroup| names.map(|name| cgroup.join(name))).find(|file| file.exists())
    });
    FILE.as_ref().and_then(|file| field(file, "oom_kill ")).unwrap_or(0)
}

fn field(file: &Path, key: &str) -> Option<u64> {
    read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

/// This process's cgroup, then its ancestors. A container may have only the last of them mounted.
fn memory_cgroups() -> impl Iterator<Item = PathBuf> {
    cgroup_folders(&read_to_string("/proc/self/cgroup").unwrap_or_default()).into_iter()
}

fn cgroup_folders(memberships: &str) -> Vec<PathBuf> {
    let path_after = |marker| memberships.lines().find_map(|line| Some(line.split_once(marker)?.1));
    let (root, path) = match path_after(":memory:/") {
        Some(path) => ("/sys/fs/cgroup/memory", path),
        None => ("/sys/fs/cgroup", path_after("0::/").unwrap_or_default()),
    };
    Path::new(path).ancestors().map(|path| Path::new(root).join(path)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_of_cgroups_are_found() {
        assert_eq!(
            cgroup_folders("0::/a/b\n"),
            ["/sys/fs/cgroup/a/b", "/sys/fs/cgroup/a", "/sys/fs/cgroup"].map(PathBuf::from)
        );
        assert_eq!(
            cgroup_folders("4:memory:/a\n0::/b\n"),
            ["/sys/fs/cgroup/memory/a", "/sys/fs/cgroup/memory"].map(PathBuf::from)
        );
    }
}
