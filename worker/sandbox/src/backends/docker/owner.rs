//! Names the process that owns a container, in a way that lets another prove it dead.

use std::fs;
use std::sync::LazyLock;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// `boot id/pid namespace/pid/start time`. A pid means something only in one namespace of one boot,
/// and only together with its start time.
pub fn this_process() -> &'static str {
    static OWNER: LazyLock<String> = LazyLock::new(|| {
        let pid = std::process::id();
        let known = || Some(format!("{}/{pid}/{}", place()?, state_and_start(&pid.to_string())?.1));
        known().unwrap_or_else(|| "unknown".into())
    });
    &OWNER
}

/// False whenever there is doubt.
pub fn is_dead(owner: &str) -> bool {
    let proof = || {
        let (pid, start) = owner.strip_prefix(&place()?)?.strip_prefix('/')?.split_once('/')?;
        if test_kill_process(Pid::from_raw(pid.parse::<u32>().ok()?.try_into().ok()?)?) == Err(Errno::SRCH) {
            return Some(true);
        }
        let (state, actual_start) = state_and_start(pid)?;
        Some(state == "Z" || actual_start != start)
    };
    proof().unwrap_or(false)
}

fn place() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{}/{}", boot.trim(), fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

fn state_and_start(pid: &str) -> Option<(String, String)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').map(String::from);
    fields.next().zip(fields.nth(18))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_of_this_host_can_be_proved_dead() {
        let (here, pid) = (place().unwrap(), std::process::id());
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();

        assert!(is_dead(&format!("{here}/{}/1", child.id())));
        assert!(is_dead(&format!("{here}/{pid}/0")), "the pid was reused");
        for owner in
            [this_process(), "unknown", "", &format!("elsewhere/pid:[1]/{}/1", child.id()), &format!("{here}/-1/1")]
        {
            assert!(!is_dead(owner), "{owner}");
        }
    }
}
