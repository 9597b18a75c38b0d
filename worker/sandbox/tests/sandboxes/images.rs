//! Images of all kinds, on every backend that runs them.

use evalq_core::policy::Policy;
use evalq_sandbox::{Command, Content, Exit, Sandbox, SandboxError};
use serde_json::json;

use crate::lab::{Lab, MIB, sh, shell, succeeded, test_image, until};
use crate::snapshots::{copy_of, inventory};

crate::with_an_image!(
    changes_deep_in_the_image_and_its_volumes_are_never_missed,
    an_image_may_have_only_sh_a_user_and_an_entrypoint,
    an_agent_that_removes_its_shell_breaks_the_sandbox_and_keeps_its_files,
    an_agent_that_gets_the_guest_killed_for_memory_breaks_the_sandbox,
    setuid_programs_work_only_with_dockers_defaults_and_where_the_policy_allows,
    a_container_has_dockers_limits_and_no_more_rights,
    a_start_that_is_abandoned_leaves_nothing,
    a_32_bit_program_has_sockets,
    an_evals_volume_takes_the_place_of_the_images,
);

async fn changes_deep_in_the_image_and_its_volumes_are_never_missed(lab: &Lab) {
    let steps =
        "RUN mkdir -p /var/lib/data/a/x /var/lib/data/b && echo a > /var/lib/data/a/x/f && echo b > /var/lib/data/b/f
            VOLUME /var/lib/data";
    let spec = json!({"image": lab.build(steps).await.unwrap()});
    let sandbox = lab.start_with(spec.clone()).await;
    let paths = "/usr/share /var/lib /etc/apt /usr/bin/ta[ci]* /opt";
    // Looking first fills the caches that could hide a change.
    inventory(&sandbox, paths).await;
    assert!(sandbox.snapshot().await.unwrap().size < 10_000);

    let work = "f=/usr/share/doc/bash/copyright; touch -r $f /tmp/time; printf X 1<> $f; touch -r /tmp/time $f
            echo >> /var/lib/dpkg/status; chmod 600 /usr/share/doc/dash/copyright; chown 7:8 /usr/share/doc/sed
            rm /usr/bin/tac; rm -r /etc/apt; mkdir /etc/apt; mv /usr/share/doc/grep /opt/moved
            rm -r /usr/share/doc/gzip; ln -s sed /usr/share/doc/gzip; cd /var/lib/data; mv a c; mv b a; mv c b";
    sh(&sandbox, work).await;
    sandbox.put(None, "/bin/tack", Content::Bytes("".into())).await.unwrap();
    let copy = copy_of(lab, &sandbox, spec).await;
    let (expected, actual) = (inventory(&sandbox, paths).await, inventory(&copy, paths).await);
    let differences: Vec<_> = expected.lines().zip(actual.lines()).filter(|(a, b)| a != b).take(5).collect();
    assert!(expected == actual && actual.contains("/usr/bin/tack"), "{differences:#?}");
}

async fn an_image_may_have_only_sh_a_user_and_an_entrypoint(lab: &Lab) {
    let steps = "RUN rm /bin/bash && useradd -m -G audio agent\nUSER agent\nWORKDIR /home/agent\nENV FROM=image
            ENTRYPOINT [\"false\"]\nCMD [\"no\"]";
    // Kubernetes would wait for a node that has so many.
    let cpus = (!lab.is_kubernetes()).then_some(9999);
    let sandbox = lab.start_with(json!({"image": lab.build(steps).await.unwrap(), "cpus": cpus})).await;
    let seen = sh(&sandbox, "echo ${0##*/} $(id -Gn) $PWD $HOME $FROM").await;
    assert_eq!(seen, "sh agent audio /home/agent /home/agent image\n");
    let as_user = async |user: &str, text| {
        succeeded(sandbox.exec(Command { user: Some(user.into()), ..shell(text) }).await.unwrap())
    };
    assert_eq!(as_user("root", "usermod -aG video agent && useradd -mu 1500 late && id -u").await, "0\n");
    assert_eq!(sh(&sandbox, "id -Gn").await, "agent audio video\n");
    assert_eq!(as_user("1500", "echo $(id -gn) $HOME").await, "late /home/late\n");
    as_user("root", "sed -i /^agent:/d /etc/passwd").await;
    assert_eq!(sh(&sandbox, "echo $HOME").await, "/home/agent\n");
    assert!(matches!(lab.try_start(json!({"user": "stranger"})).await, Err(SandboxError::Refused(_))));
}

async fn an_agent_that_removes_its_shell_breaks_the_sandbox_and_keeps_its_files(lab: &Lab) {
    let sandbox = lab.start().await;
    sh(&sandbox, "echo 42 > answer; rm /bin/bash /bin/sh").await;
    assert!(matches!(sandbox.exec(shell("true")).await, Err(SandboxError::Broken(_))));
    let clean = lab.start().await;
    clean.restore(&sandbox.snapshot().await.unwrap().file, Some(&["answer".into()])).await.unwrap();
    assert_eq!(sh(&clean, "cat answer").await, "42\n");
}

async fn an_agent_that_gets_the_guest_killed_for_memory_breaks_the_sandbox(lab: &Lab) {
    let sandbox = lab.start_with(json!({"memory": 32 * MIB})).await;
    sh(&sandbox, "! prlimit --pid 1 --cpu=0").await;
    if !has_cgroups(&sandbox) {
        // Process 1 then does the killing, and spares itself.
        return assert_ne!(sandbox.exec(shell("python3 -c 'b\"x\" * 99_000_000'")).await.unwrap().exit, Exit::Code(0));
    }
    let hog = "echo 1000 > /proc/1/oom_score_adj; echo 0 > /proc/self/oom_score_adj; head -c 60000000 /dev/zero > /dev/shm/fill";
    let ended = sandbox.exec(shell(hog)).await;
    assert!(matches!(&ended, Err(SandboxError::Broken(why)) if why.contains("out of memory")), "{ended:?}");
}

async fn setuid_programs_work_only_with_dockers_defaults_and_where_the_policy_allows(lab: &Lab) {
    let image = lab.build("RUN install -m 4755 /usr/bin/env /usr/bin/as-root").await.unwrap();
    let spec = |image: &str, user, defaults| json!({"image": image, "user": user, "docker_defaults": defaults});
    assert_eq!(sh(&lab.start_with(spec(&image, "nobody", false)).await, "as-root id -u").await, "65534\n");
    let sandbox = lab.start_with(spec(&image, "nobody", true)).await;
    let as_root = "as-root setpriv --reuid=0 --regid=0 --clear-groups sh -c 'id -u; kill -9 1
            for part in mem environ fd/0; do head -c0 /proc/1/$part && echo $part; done; prlimit --pid 1 --cpu=0 || echo safe'";
    assert_eq!(sh(&sandbox, as_root).await, "0\nsafe\n");
    let threads = "import threading as t; t.stack_size(65536); e = t.Event()
[t.Thread(target=e.wait).start() for _ in range(1100)]; e.set()";
    sh(&sandbox, &format!("python3 -c '{threads}'")).await;

    let cluster = lab.with_policy(Policy::default());
    let on_cluster = async |lab: &Lab| {
        let refused = lab.try_start(spec(&image, "nobody", true)).await.err().unwrap().to_string();
        assert!(refused.contains("/as-root") && refused.contains("setuid = true"), "{refused}");
        let as_nobody = Command { user: Some("nobody".into()), ..shell("true") };
        let later = lab.start_with(spec(&image, "root", true)).await.exec(as_nobody).await;
        assert!(matches!(later, Err(SandboxError::Refused(_))), "{later:?}");
        for needs_none in [spec(&image, "root", true), spec(&test_image(), "nobody", true)] {
            sh(&lab.start_with(needs_none).await, "grep -q 'NoNewPrivs:.1' /proc/self/status").await;
        }
    };
    cluster.test(on_cluster).await;
}

async fn a_start_that_is_abandoned_leaves_nothing(lab: &Lab) {
    let never_healthy = json!({"image": test_image(), "command": ["sleep", "987"], "healthcheck": {"run": "false"}});
    tokio::select! {
        _ = lab.try_start(json!({"services": {"slow": never_healthy}})) => panic!("it cannot have started"),
        () = until(async || !lab.containers().await.is_empty()) => {}
    }
}

fn has_cgroups(sandbox: &Sandbox) -> bool {
    !sandbox.warnings().iter().any(|warning| warning.contains("no cgroups"))
}

async fn a_container_has_dockers_limits_and_no_more_rights(lab: &Lab) {
    let sandbox = lab.start_with(json!({"cpus": 0.5})).await;
    let status = sh(&sandbox, "sed -En 's/^(CapEff|CapBnd|NoNewPrivs|Seccomp):\\s//p' /proc/self/status").await;
    assert_eq!(status, "00000000a00405fb\n00000000a00405fb\n1\n2\n");
    let attempts = "for attempt in 'unshare -U true' 'mount -t tmpfs x /mnt' 'mknod /disk b 7 0' 'hostname x' \\
        'test -w /proc/sys/kernel/core_pattern' 'test -s /proc/kcore'; do
        $attempt && echo $attempt; done; find /sys/fs/cgroup -name cgroup.procs -writable";
    assert_eq!(sh(&sandbox, attempts).await, "");
    let serve = "python3 -c 'import socket, pty; socket.create_server((\"\", 80)); pty.openpty()'";
    succeeded(sandbox.exec(Command { user: Some("nobody".into()), ..shell(serve) }).await.unwrap());
    if has_cgroups(&sandbox) {
        let quota = sh(&sandbox, "cd /sys/fs/cgroup; cat cpu.max || cat cpu/cpu.cfs_quota_us").await;
        assert!(quota.starts_with("50000"), "{quota}");
    }
}

/// Calls `socketcall(SYS_SOCKET, [AF_INET, SOCK_STREAM, 0])` as a 32-bit x86 program does, on a machine that has those.
const SOCKETCALL: &str = r"import ctypes, mmap, platform, socket, struct
page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | 0x40, 7)
at = ctypes.addressof(ctypes.c_char.from_buffer(page))
page.write(b'\x53\xb8' + struct.pack('<IBIBI', 102, 0xbb, 1, 0xb9, (at + 64) % 2**32) + b'\xcd\x80\x5b\xc3')
page[64:76] = struct.pack('3I', 2, 1, 0)
print(ctypes.CFUNCTYPE(ctypes.c_int)(at)() if platform.machine() == 'x86_64' else socket.socket().fileno())";

async fn a_32_bit_program_has_sockets(lab: &Lab) {
    assert_eq!(sh(&lab.start().await, &format!("python3 - <<'END'\n{SOCKETCALL}\nEND")).await, "3\n");
}

async fn an_evals_volume_takes_the_place_of_the_images(lab: &Lab) {
    let image = lab.build("VOLUME /data/").await.unwrap();
    let shared = json!({"/data": {"name": "shared"}});
    let other = json!({"image": test_image(), "command": ["sleep", "987"], "volumes": shared});
    let sandbox = lab.start_with(json!({"image": image, "volumes": shared, "services": {"other": other}})).await;
    sandbox.put(Some("other"), "/data/note", Content::Bytes("shared".into())).await.unwrap();
    assert_eq!(sh(&sandbox, "cat /data/note").await, "shared");
}
