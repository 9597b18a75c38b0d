//! The cgroups that runc has made for one container.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Debug, Default, PartialEq)]
pub struct Cgroups {
    folders: Vec<PathBuf>,
    pub memory: Option<PathBuf>,
}

impl Cgroups {
    pub fn of(pid: u32, id: &str) -> io::Result<Self> {
        Ok(Self::parse(&fs::read_to_string(format!("/proc/{pid}/cgroup"))?, id))
    }

    fn parse(memberships: &str, id: &str) -> Self {
        let is_version_2 = memberships.lines().count() == 1;
        let mut found = Self::default();
        for line in memberships.lines().filter(|line| line.ends_with(id)) {
            let Some((controllers, path)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(":/")) else {
                continue;
            };
            let hierarchy = if controllers.is_empty() && !is_version_2 { "unified" } else { controllers };
            let folder = Path::new(ROOT).join(hierarchy.trim_start_matches("name=")).join(path);
            if is_version_2 || controllers == "memory" {
                found.memory = Some(folder.clone());
            }
            found.folders.push(folder);
        }
        found
    }

    /// Does what `runc delete` would, without the cost of starting runc again.
    pub fn remove(&self) -> io::Result<()> {
        self.folders.iter().try_for_each(fs::remove_dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_containers_own_cgroups_are_found_in_both_versions() {
        let folders = |paths: &[&str]| Vec::from_iter(paths.iter().map(|path| Path::new(ROOT).join(path)));
        let first = Cgroups::parse("9:name=systemd:/c1\n4:memory:/a/c1\n3:cpu,cpuacct:/c1\n2:rdma:/a\n0::/c1\n", "c1");
        assert_eq!(first.folders, folders(&["systemd/c1", "memory/a/c1", "cpu,cpuacct/c1", "unified/c1"]));
        assert_eq!(first.memory.as_ref(), first.folders.get(1));
        let second = Cgroups::parse("0::/a.slice/c1\n", "c1");
        assert_eq!(second, Cgroups { folders: folders(&["a.slice/c1"]), memory: folders(&["a.slice/c1"]).pop() });
        assert_eq!(Cgroups::parse("0::/a.slice\n", "c1"), Cgroups::default());
    }
}
