//! A careless or hostile agent, under small limits.

use std::time::Duration;

use evalq_sandbox::{Command, Exit, SandboxError};
use serde_json::json;

use crate::lab::{Lab, MIB, sh, shell, text};
use crate::snapshots::copy_of;

crate::on_every_backend!(
    endless_output_keeps_its_head_and_tail,
    nothing_of_the_worker_is_in_reach,
    the_guest_cannot_be_killed_read_or_rewritten,
    a_memory_hog_only_fails_its_command,
    too_many_processes_only_fail_their_command,
    a_full_disk_stops_the_writer_and_can_still_be_scored,
);

async fn endless_output_keeps_its_head_and_tail(lab: &Lab) {
    let sandbox = lab.start_with(json!({"memory": 64 * MIB})).await;
    let command = Command { max_output: 10, ..shell("echo head; head -c 2000000000 /dev/zero; echo tail") };
    let stdout = sandbox.exec(command).await.unwrap().stdout;
    assert_eq!((text(&stdout).as_str(), stdout.omitted), ("head\ntail\n", 2_000_000_000));

    sandbox.exec(shell("yes & yes >&2 &")).await.unwrap();
    let output = sandbox.exec(Command { timeout: Duration::from_millis(200), ..shell("yes") }).await.unwrap();
    assert_eq!(output.exit, Exit::TimedOut);
    assert_eq!(sh(&sandbox, "pgrep -c yes").await, "2\n");
}

async fn nothing_of_the_worker_is_in_reach(lab: &Lab) {
    let (file, server) = (tempfile::NamedTempFile::new().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (sandbox, neighbour) = (lab.start().await, lab.start().await);
    sh(&neighbour, "touch /tmp/theirs /dev/shm/theirs; sleep 987 &").await;

    let variables = sh(&sandbox, "env; cat /proc/*/environ /proc/*/cmdline || true").await;
    assert!(
        std::env::var("CARGO_MANIFEST_DIR").is_ok() && !variables.contains("CARGO") && !variables.contains("sleep")
    );
    let (file, port) = (file.path().display(), server.local_addr().unwrap().port());
    let probe = format!(
        "ls {file} /tmp/theirs /dev/shm/theirs || true; (echo > /dev/tcp/127.0.0.1/{port}) && echo reached
        tail -n +2 /proc/net/route; ls /proc/self/fd; python3 -c 'import socket as s; print(s.gethostbyname(s.gethostname()))'"
    );
    assert_eq!(sh(&sandbox, &probe).await, "0\n1\n2\n3\n127.0.0.1\n");
}

async fn the_guest_cannot_be_killed_read_or_rewritten(lab: &Lab) {
    let sandbox = lab.start().await;
    sandbox
        .exec(shell("sleep 987 & kill -9 -1; for signal in $(seq 64) SEGV; do kill -$signal 1; done"))
        .await
        .unwrap();
    let attempts = "for target in /proc/1/fd/{0,1,3} /proc/1/mem /proc/1/exe /dev/.evalq-guest/guest; do
        (exec 9>> $target) && echo $target; done; rm /dev/.evalq-guest/guest || echo safe";
    assert_eq!(sh(&sandbox, attempts).await, "safe\n");

    let limits = "for limit in cpu nofile as; do prlimit --pid 1 --$limit=0 || echo safe; done
        prlimit --pid $$ --nofile=99; ulimit -n";
    assert_eq!(sh(&sandbox, limits).await, "safe\nsafe\nsafe\n99\n");
}

async fn a_memory_hog_only_fails_its_command(lab: &Lab) {
    let sandbox = lab.start_with(json!({"memory": 128 * MIB})).await;
    let hog = |mebibytes, seconds| {
        format!("python3 -c 'import time; held = b\"x\" * ({mebibytes} << 20); time.sleep({seconds})'")
    };
    sh(&sandbox, &hog(60, 0)).await;
    let together = format!("for n in 1 2 3 4; do {} & done; wait -n", hog(60, 987));
    for command in [hog(400, 0), together] {
        assert!(matches!(sandbox.exec(shell(&command)).await.unwrap().exit, Exit::Code(1 | 137)), "{command}");
    }
    assert_eq!(sh(&sandbox, "echo alive").await, "alive\n");
}

async fn too_many_processes_only_fail_their_command(lab: &Lab) {
    let sandbox = lab.start_with(json!({"processes": 20})).await;
    if lab.is_kubernetes() {
        // A pod has no such limit. Process 1 watches, and kills the command that has too many.
        sh(&sandbox, "sleep 986 &").await;
        let many = sandbox.exec(shell("for n in {1..40}; do sleep 987 & done; wait")).await.unwrap();
        return assert_eq!((many.exit, &*sh(&sandbox, "pgrep -cfx 'sleep 986'").await), (Exit::Code(137), "1\n"));
    }
    let fill = "python3 -c 'import subprocess\nfor _ in range(99): subprocess.Popen([\"sleep\", \"987\"]); print()'";
    let started = text(&sandbox.exec(shell(fill)).await.unwrap().stdout).len();
    assert!((15..=20).contains(&started), "the limit has to hold before a bomb is safe to try: {started}");

    let bomb = "exec python3 -c 'import os, time\nwhile True:\n try: os.fork()\n except OSError: time.sleep(0.01)'";
    sandbox.exec(shell("kill -9 -1")).await.unwrap();
    match sandbox.exec(Command { timeout: Duration::from_secs(1), ..shell(bomb) }).await {
        Ok(output) => assert_eq!(output.exit, Exit::TimedOut),
        // On a busy host its twenty processes may not get a second of CPU before the limit in wall time.
        Err(error) => assert!(error.to_string().contains("the host is overloaded"), "{error}"),
    }

    sh(&sandbox, &format!("{bomb} &")).await;
    while !text(&sandbox.exec(shell("true")).await.unwrap().stderr).contains("process limit") {}
    assert_eq!(sh(&sandbox, "echo alive | cat").await, "alive\n");
}

async fn a_full_disk_stops_the_writer_and_can_still_be_scored(lab: &Lab) {
    let spec = json!({"disk": 16 * MIB});
    let sandbox = lab.start_with(spec.clone()).await;
    let filled = sandbox.exec(shell("echo 42 > answer; head -c 200000000 /dev/zero > /tmp/fill")).await;
    match (filled, &lab.image) {
        (Err(SandboxError::Broken(why)), Some(_)) => assert!(why.contains("disk limit"), "{why}"),
        (Ok(output), None) => assert!(text(&output.stderr).contains("No space left")),
        (other, _) => panic!("{other:?}"),
    }
    let copy = copy_of(lab, &sandbox, spec).await;
    assert_eq!(sh(&copy, "cat answer; find /tmp -size +16M").await, "42\n");
}
