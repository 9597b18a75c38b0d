//! Running commands, and reaching the worker from inside.

use std::time::Duration;

use evalq_sandbox::{Command, Exit, Program, SandboxError};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::lab::{Lab, sh, shell, succeeded, text, until_exists, until_quiet};

crate::on_every_backend!(
    a_command_gets_its_input_and_gives_its_output,
    odd_commands_run_or_say_why_not,
    a_script_and_its_attachment_last_as_long_as_the_command,
    commands_run_side_by_side,
    a_timeout_kills_everything_that_the_command_started,
    an_interruption_keeps_the_output_and_spares_later_commands,
    a_dropped_command_is_killed,
    a_background_process_outlives_its_command,
    an_ordinary_user_has_no_privileges,
    connections_to_a_listener_come_out_whole,
);

async fn a_command_gets_its_input_and_gives_its_output(lab: &Lab) {
    let sandbox = lab.start_with(json!({"env": {"A": "spec", "B": "spec"}})).await;
    let command = Command {
        env: vec![("B".into(), "$(own)".into())],
        stdin: b"\0\xff".as_slice().into(),
        ..shell(r#"cat; echo "$A $B $PWD $HOME" > /dev/stderr; exit 3"#)
    };
    let output = sandbox.exec(command).await.unwrap();
    assert_eq!((&output.stdout.head[..], output.exit), (&b"\0\xff"[..], Exit::Code(3)));
    assert_eq!(text(&output.stderr), "spec $(own) /workspace /root\n");

    assert_eq!(sandbox.exec(shell("kill -TERM $$")).await.unwrap().exit, Exit::Code(143));
    assert_eq!(
        sh(&sandbox, "cat; yes | head -1; umask; echo a | awk 1; ls -A /tmp /workspace").await,
        "y\n0022\na\n/tmp:\n\n/workspace:\n"
    );
    succeeded(sandbox.exec(Command::new(Program::LoginShell("shopt -q login_shell".into()))).await.unwrap());
}

async fn odd_commands_run_or_say_why_not(lab: &Lab) {
    let sandbox = lab.start().await;
    let with_env = |value: String| Command { env: vec![("A".into(), value)], ..shell("true") };
    for command in [shell("echo a\0b"), with_env("a\0b".into()), with_env("a".repeat(1 << 20))] {
        assert!(matches!(sandbox.exec(command).await.unwrap().exit, Exit::NotStarted(_)));
    }
    assert_eq!(sandbox.exec(shell("--version")).await.unwrap().exit, Exit::Code(127));
    assert_eq!(sh(&sandbox, &format!("wc -c <<END\n{}\nEND", "a".repeat(999_999))).await, "1000000\n");
    let elsewhere = sandbox.exec(Command { service: Some("db".into()), ..shell("true") }).await;
    let stranger = sandbox.exec(Command { user: Some("stranger".into()), ..shell("true") }).await;
    assert!(matches!((elsewhere, stranger), (Err(SandboxError::Refused(_)), Err(SandboxError::Refused(_)))));

    sh(&sandbox, "rmdir /workspace").await;
    assert_eq!(sh(&sandbox, "pwd").await, "/workspace\n");
}

async fn a_script_and_its_attachment_last_as_long_as_the_command(lab: &Lab) {
    let sandbox = lab.start_with(json!({"user": "nobody"})).await;
    let script = |content: &'static str| Command {
        attachment: Some(("STATE".into(), "{}".into())),
        ..Command::new(Program::Script { name: "tools/hint.py".into(), content: content.into() })
    };
    let source = "#!/usr/bin/env python3\nimport os\nstate = os.environ['STATE']\nassert open(state).read() == '{}'\nprint(__file__, state, end='')";
    let paths = succeeded(sandbox.exec(script(source)).await.unwrap());
    assert!(paths.contains("/hint.py "), "{paths}");
    sh(&sandbox, &format!("for path in {paths}; do test ! -e $path; done")).await;
    assert!(matches!(sandbox.exec(script("#!/no/such/program\n")).await.unwrap().exit, Exit::NotStarted(_)));
}

async fn commands_run_side_by_side(lab: &Lab) {
    let sandbox = lab.start().await;
    sh(&sandbox, "mkfifo pipe").await;
    assert_eq!(tokio::join!(sh(&sandbox, "cat pipe"), sh(&sandbox, "echo over > pipe")).0, "over\n");
}

async fn a_timeout_kills_everything_that_the_command_started(lab: &Lab) {
    let sandbox = lab.start().await;
    let command = shell("trap '' TERM; sleep 987 & timeout 987 sleep 987 & sleep 987");
    let output = sandbox.exec(Command { timeout: Duration::from_millis(500), ..command }).await.unwrap();
    assert_eq!(output.exit, Exit::TimedOut);
    until_quiet(&sandbox).await;
}

async fn an_interruption_keeps_the_output_and_spares_later_commands(lab: &Lab) {
    let sandbox = lab.start().await;
    let interrupt = async {
        until_exists(&sandbox, "begun").await;
        sandbox.interrupt().await;
    };
    let output = tokio::join!(sandbox.exec(shell("echo begun; touch begun; sleep 987")), interrupt).0.unwrap();
    assert_eq!((text(&output.stdout).as_str(), output.exit), ("begun\n", Exit::TimedOut));
    assert_eq!(sh(&sandbox, "sleep 0.1; echo later").await, "later\n");
}

async fn a_dropped_command_is_killed(lab: &Lab) {
    let sandbox = lab.start().await;
    // Checked inside the future, since `select!` drops the command before it runs a branch.
    let seen_running = async {
        until_exists(&sandbox, "begun").await;
        sandbox.has_background().await.unwrap()
    };
    tokio::select! {
        output = sandbox.exec(shell("sleep 987 & touch begun; sleep 987")) => panic!("{output:?}"),
        running = seen_running => assert!(running),
    }
    until_quiet(&sandbox).await;
}

async fn a_background_process_outlives_its_command(lab: &Lab) {
    let sandbox = lab.start().await;
    sh(&sandbox, "mkfifo go; (read < go; head -c 5000000 /dev/zero && touch printed) &").await;
    assert!(!sandbox.snapshot().await.unwrap().exact);
    assert_eq!(sh(&sandbox, "echo > go").await, "");
    until_exists(&sandbox, "printed").await;
    until_quiet(&sandbox).await;
    assert!(sandbox.snapshot().await.unwrap().exact);
}

async fn an_ordinary_user_has_no_privileges(lab: &Lab) {
    let sandbox = lab.start_with(json!({"user": "nobody", "workdir": "/srv/deep/work"})).await;
    let seen = sh(&sandbox, "touch mine; id -un; pwd; grep -E 'CapEff|NoNewPrivs' /proc/self/status").await;
    assert_eq!(seen, "nobody\n/srv/deep/work\nCapEff:\t0000000000000000\nNoNewPrivs:\t1\n");
}

async fn connections_to_a_listener_come_out_whole(lab: &Lab) {
    let sandbox = lab.start().await;
    let (port, mut connections) = sandbox.listen().await.unwrap();
    let server = tokio::spawn(async move {
        // The first connection is never read, and must hold up neither the others nor commands.
        let _stuck = connections.recv().await;
        while let Some(connection) = connections.recv().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = tokio::io::split(connection);
                tokio::io::copy(&mut reader, &mut writer).await.unwrap();
                writer.shutdown().await.unwrap();
            });
        }
    });
    let client = format!(
        "python3 - <<END
import os, socket, threading
stuck = socket.create_connection(('localhost', {port}))
threading.Thread(target=stuck.sendall, args=[bytes(50_000_000)], daemon=True).start()
for size in [3_000_000] + [10] * 100:
    sent, link = os.urandom(size), socket.create_connection(('localhost', {port}))
    threading.Thread(target=lambda: (link.sendall(sent), link.shutdown(socket.SHUT_WR))).start()
    assert link.makefile('rb').read() == sent
END"
    );
    sh(&sandbox, &client).await;
    drop(sandbox);
    server.await.unwrap();
}
