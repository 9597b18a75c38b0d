//! What is particular to the native runtime: its processes on the host, and an ordinary user's rights.

mod pulls;
pub mod registry;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use evalq_sandbox::{NOBODY, SandboxError};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::json;

use crate::lab::{Lab, MIB, sh, shell, until, until_exists};

/// The id and the guest's pid of the lab's only container.
async fn only_container(lab: &Lab) -> (String, Pid) {
    let [sandbox] = &lab.containers().await[..] else { panic!("there is not one sandbox") };
    let id = fs::read_dir(Path::new(sandbox).join("state")).unwrap().next().unwrap().unwrap().file_name();
    let pid = fs::read_to_string(Path::new(sandbox).join(&id).join("pid")).unwrap();
    (id.into_string().unwrap(), Pid::from_raw(pid.parse().unwrap()).unwrap())
}

fn parent(pid: Pid) -> Pid {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:\t")?.parse().ok()).unwrap()).unwrap()
}

fn has_cgroup(id: &str) -> bool {
    !std::process::Command::new("find").args(["/sys/fs/cgroup", "-name", id]).output().unwrap().stdout.is_empty()
}

#[tokio::test]
async fn a_guest_killed_from_outside_is_an_infrastructure_error() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"memory": 32 * MIB})).await;
        // An earlier shortage of memory must not shift the blame to the agent.
        sandbox.exec(shell("python3 -c 'b\"x\" * 99_000_000'; sleep 3")).await.unwrap();
        let kill = async {
            until_exists(&sandbox, "begun").await;
            kill_process(only_container(lab).await.1, Signal::KILL).unwrap();
        };
        let running = tokio::join!(sandbox.exec(shell("touch begun; sleep 987")), kill).0;
        assert!(matches!(running, Err(SandboxError::Infrastructure(_))), "{running:?}");
    };
    Lab::native().test(test).await;
}

#[tokio::test]
async fn nothing_is_left_of_deep_folders_or_after_the_shim_is_killed() {
    for kills_shim in [false, true] {
        let test = async |lab: &Lab| {
            let sandbox = lab.start().await;
            let deep = "import os\nfor _ in range(5000): os.mkdir('d', 0); os.chown('d', 7, 7); os.chdir('d')";
            sh(&sandbox, &format!("python3 -c \"{deep}\"; sleep 987 &")).await;
            let (id, guest) = only_container(lab).await;
            assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&id));
            if kills_shim {
                kill_process(parent(guest), Signal::KILL).unwrap();
            }
            drop(sandbox);
            lab.sandboxes.drain().await;
            until(async || !has_cgroup(&id)).await;
        };
        Lab::native().test(test).await;
    }
}

#[tokio::test]
async fn no_socket_leads_to_the_hypervisor_or_the_kernels_ciphers() {
    let test = async |lab: &Lab| {
        let open =
            "for family in 38 40; do python3 -c \"import socket; socket.socket($family, 5)\" 2>&1 | tail -n1; done";
        assert_eq!(sh(&lab.start().await, open).await.matches("Operation not permitted").count(), 2);
    };
    Lab::native().test(test).await;
}

#[tokio::test]
async fn a_sweep_removes_only_what_nobody_uses() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start().await;
        let live = lab.containers().await;
        fs::create_dir_all(Path::new(&format!("{}-left", live[0])).join("upper")).unwrap();
        lab.with_policy(Default::default()).sandboxes.sweep().await;
        until(async || lab.containers().await == live).await;
        sh(&sandbox, "true").await;
    };
    Lab::native().test(test).await;
}

#[tokio::test]
async fn sandboxes_with_the_same_addresses_do_not_reach_each_other() {
    let test = async |lab: &Lab| {
        let with = |word: &str| {
            let serve = format!("cd /srv; echo {word} > page; exec python3 -m http.server");
            let check = json!({"run": "echo > /dev/tcp/localhost/8000"});
            let web = json!({"image": lab.image, "command": ["sh", "-c", serve], "healthcheck": check});
            lab.start_with(json!({"services": {"web": web}}))
        };
        let (first, second) = tokio::join!(with("one"), with("two"));
        let fetch = "hostname -i; exec 3<> /dev/tcp/web/8000; printf 'GET /page HTTP/1.0\r\n\r\n' >&3; tail -n1 <&3";
        assert_eq!([sh(&first, fetch).await, sh(&second, fetch).await], ["10.213.0.2\none\n", "10.213.0.2\ntwo\n"]);
    };
    Lab::native().test(test).await;
}

#[tokio::test]
async fn a_sandbox_has_none_of_the_workers_soft_limits_or_its_umask() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start_with(json!({"user": "nobody", "volumes": {"/a/b/c": {}}})).await;
        let seen = sh(&sandbox, "ulimit -s; ulimit -t; stat -c %a /a/b /etc/hosts /.dockerenv").await;
        assert_eq!(seen, "8192\nunlimited\n755\n644\n644\n");
    };
    Lab::native().test(test).await;
}

#[tokio::test]
async fn a_service_does_not_use_up_the_agents_processes() {
    let test = async |lab: &Lab| {
        let many = "for n in $(seq 25); do sleep 987 & done";
        let command = json!(["sh", "-c", format!("{many}; touch /ready; wait")]);
        let busy = json!({"image": lab.image, "command": command, "healthcheck": {"run": "test -e /ready"}});
        let sandbox = lab.start_with(json!({"processes": 40, "services": {"busy": busy}})).await;
        assert_eq!(sh(&sandbox, &format!("{many}; jobs -p | wc -l")).await, "25\n");
    };
    Lab::native().test(test).await;
}

/// Runs some of this program's tests again as `nobody`, with these subordinate ids, and with no right to cgroups.
async fn as_an_ordinary_user(subordinate_ids: &str, arguments: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let (program, ids) = (folder.path().join("tests"), folder.path().join("ids"));
    fs::set_permissions(folder.path(), Permissions::from_mode(0o1777)).unwrap();
    fs::write(&ids, subordinate_ids).unwrap();
    let docker = fs::metadata("/var/run/docker.sock").unwrap().gid();
    let script = format!(
        "cp {own:?} {program:?}; mount --bind {ids:?} /etc/subuid; mount --bind {ids:?} /etc/subgid; unset DOCKER_CONFIG
        export TMPDIR={folder:?} HOME={folder:?}; cd; chmod +rx {program:?}; umask 077; ulimit -Ss 20000; ulimit -St 5000
        exec setpriv --reuid={NOBODY} --regid={NOBODY} --groups={docker} {program:?} \"$@\"",
        own = std::env::current_exe().unwrap(),
        folder = folder.path(),
    );
    let mut command = tokio::process::Command::new(if geteuid().is_root() { "env" } else { "sudo" });
    let variables =
        ["CARGO_MANIFEST_DIR", "EVALQ_TEST_IMAGE"].map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
    command
        .args(variables.into_iter().flatten())
        .args(["unshare", "--mount", "sh", "-ec", &script, "-"])
        .args(arguments);
    let output = command.output().await.unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && !printed.contains(" 0 passed"), "{printed}");
}

#[tokio::test]
async fn the_suite_passes_for_an_ordinary_user() {
    as_an_ordinary_user(
        "nobody:3000000:65536\n",
        &["on_native::", "native::pulls", "native::nothing_is_left", "native::a_sandbox_has", "native::a_service"],
    )
    .await;
}

#[tokio::test]
async fn a_user_with_no_subordinate_ids_is_told_what_is_missing() {
    as_an_ordinary_user("", &["--ignored", "native::with_one_user"]).await;
}

#[tokio::test]
#[ignore = "the test above runs it, as another user"]
async fn with_one_user() {
    let test = async |lab: &Lab| {
        let web = json!({"image": lab.image, "command": ["python3", "-m", "http.server"]});
        let sandbox = lab.start_with(json!({"services": {"web": web}})).await;
        let work = "until echo > /dev/tcp/web/8000; do sleep 0.1; done; rm -r /usr/share/doc; id -u";
        assert_eq!(sh(&sandbox, work).await, "0\n");
        let warnings = sandbox.warnings().join(" ");
        assert!(warnings.contains("no subordinate ids") && warnings.contains("no cgroups"), "{warnings}");
        let refused = lab.try_start(json!({"user": "nobody"})).await.err();
        assert!(matches!(&refused, Some(SandboxError::Refused(why)) if why.contains("/etc/subuid")), "{refused:?}");

        let auto =
            Lab::on(evalq_core::runtime::RuntimeSettings { runtime: Default::default(), ..lab.settings.clone() });
        let chosen = auto.sandboxes.check(evalq_core::plan::SandboxKind::Image).await.unwrap();
        assert!(chosen.starts_with("Docker") && chosen.contains("no subordinate ids"), "{chosen}");
    };
    Lab::native().test(test).await;
}
