//! Snapshots: a restored sandbox has the same files, or only those that were carried.

use evalq_sandbox::Sandbox;
use serde_json::{Value, json};

use crate::lab::{Lab, MIB, sh};

crate::on_every_backend!(
    every_kind_of_file_comes_back,
    a_clean_sandbox_gets_only_what_is_carried,
    a_carried_link_cannot_reach_hidden_files,
    paths_that_are_too_long_or_deep_do_not_cost_the_rest,
    thousands_of_files_come_back,
);

/// Everything that a snapshot promises to keep about what is under these paths.
pub async fn inventory(sandbox: &Sandbox, paths: &str) -> String {
    let list = format!(
        "find {paths} ! -type s ! -type d -printf '%p %y %m %U:%G %T@ %s %n %l\\n' -o -type d -printf '%p %m %U:%G\\n' | sort
        find {paths} -type f -readable -size -9M -exec md5sum {{}} + | sort"
    );
    sh(sandbox, &list).await
}

pub async fn copy_of(lab: &Lab, sandbox: &Sandbox, spec: Value) -> Sandbox {
    let (snapshot, copy) = (sandbox.snapshot().await.unwrap(), lab.start_with(spec).await);
    copy.restore(&snapshot.file, None).await.unwrap();
    copy
}

async fn every_kind_of_file_comes_back(lab: &Lab) {
    let spec = json!({"user": "nobody", "disk": 32 * MIB});
    let sandbox = lab.start_with(spec.clone()).await;
    let work = r#"mkdir -p deep/er empty; echo text > deep/er/file; ln deep/er/file /tmp/hard; ln -s nowhere soft
        echo a > /dev/shm/shared; echo b > "$(printf 'odd\377\nname')"; mkfifo fifo; head -c 1000000 /dev/urandom > noise
        echo c > locked; chmod 000 locked; echo d > setuid; chmod 4711 setuid; touch -d 2001-01-01 deep/er/file deep
        echo start > sparse; truncate -s 100M sparse; echo middle >> sparse; truncate -s 200M sparse; truncate -s 1T void
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'"#;
    sh(&sandbox, work).await;
    let copy = copy_of(lab, &sandbox, spec.clone()).await;
    let copy_of_copy = copy_of(lab, &copy, spec).await;

    let paths = "/workspace /tmp /dev/shm";
    assert_eq!(inventory(&copy_of_copy, paths).await, inventory(&sandbox, paths).await);
    let seen =
        sh(&copy_of_copy, "date -r deep +%Y; dd if=sparse bs=1 skip=100M count=7; chmod 600 locked; cat locked").await;
    assert_eq!(seen, "2001\nmiddle\nc\n");
}

async fn a_clean_sandbox_gets_only_what_is_carried(lab: &Lab) {
    let (sandbox, clean) = (lab.start().await, lab.start().await);
    for fresh in [&sandbox, &clean] {
        sh(fresh, "mkdir src gone linked; for f in Makefile src/a src/b note gone/x linked/x; do echo old > $f; done")
            .await;
    }
    let work = "echo cheat > Makefile; touch conftest.py srcs; echo new > src/a; rm -r src/b note gone linked
        ln -s src linked; echo shared > /tmp/shared; ln /tmp/shared src/c; mkdir -p out/deep; echo new > out/deep/answer";
    sh(&sandbox, work).await;
    let carry = ["src/", "/workspace/note", "gone/x", "linked/x", "out/deep/answer", "never"].map(String::from);
    clean.restore(&sandbox.snapshot().await.unwrap().file, Some(&carry)).await.unwrap();
    let seen = sh(&clean, "find . /tmp ! -type d | sort | xargs grep -H ''; ls -A / | grep evalq || true").await;
    assert_eq!(seen, "./Makefile:old\n./out/deep/answer:new\n./src/a:new\n./src/c:shared\n");
}

async fn a_carried_link_cannot_reach_hidden_files(lab: &Lab) {
    let (sandbox, clean) = (lab.start().await, lab.start().await);
    let work = "touch real; ln -s real inner; ln -s /usr/bin/python3 python; ln -s /tmp/expected early
        ln -s /tests/expected late; ln -s / root; ln -s early chain; ln -s expected beside";
    sh(&sandbox, work).await;
    sh(&clean, "echo 42 > /tmp/expected").await;
    clean.restore(&sandbox.snapshot().await.unwrap().file, Some(&["/workspace".into()])).await.unwrap();
    assert_eq!(sh(&clean, "ls").await, "inner\npython\nreal\n");
}

async fn paths_that_are_too_long_or_deep_do_not_cost_the_rest(lab: &Lab) {
    let sandbox = lab.start().await;
    let work = "mkdir -p $(printf 'deep/%.0s' {1..520}) long; echo 42 | tee answer > long/file
        for n in {1..45}; do mkdir outer; mv long outer/$(printf 'x%.0s' {1..200}); mv outer long; done";
    sh(&sandbox, work).await;
    let snapshot = sandbox.snapshot().await.unwrap();
    assert!(!snapshot.exact);
    for only in [None, Some(&["/workspace".into()][..])] {
        let copy = lab.start().await;
        copy.restore(&snapshot.file, only).await.unwrap();
        assert_eq!(sh(&copy, "cat answer; ls").await, "42\nanswer\ndeep\nlong\n");
    }
}

async fn thousands_of_files_come_back(lab: &Lab) {
    let sandbox = lab.start().await;
    sh(&sandbox, "for d in $(seq 30); do mkdir $d; for f in $(seq 100); do echo $d $f > $d/$f; done; done").await;
    let copy = copy_of(lab, &sandbox, json!({})).await;
    assert!(inventory(&copy, ".").await == inventory(&sandbox, ".").await);
}
