//! The runtimes that run images, and what a run has on them.

use std::process::Command;

use evalq_core::report::RunStatus;

pub const RUNTIMES: [&str; 2] = ["native", "docker"];
/// All labs share it, so that each image is unpacked once.
pub const SANDBOX_DIR: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/sandboxes");

/// The ids of its containers in Docker, running or not, and the folders of its native sandboxes.
pub fn containers(run: &RunStatus) -> Vec<String> {
    let label = format!("label=evalq.run={}", run.id);
    let listed = Command::new("docker").args(["ps", "--all", "--quiet", "--filter", &label]).output().unwrap();
    assert!(listed.status.success());
    let work = format!("{SANDBOX_DIR}/native-{}/work", rustix::process::geteuid().as_raw());
    let folders = std::fs::read_dir(work).into_iter().flatten().flatten().map(|it| it.path().display().to_string());
    let native = folders.filter(|folder| folder.contains(&run.id.0));
    String::from_utf8_lossy(&listed.stdout).lines().map(String::from).chain(native).collect()
}
