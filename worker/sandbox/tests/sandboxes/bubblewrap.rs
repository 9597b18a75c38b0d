//! What is particular to a sandbox with no image.

use std::os::unix::fs::MetadataExt;

use evalq_core::plan::SandboxKind;
use evalq_core::policy::Policy;
use evalq_sandbox::{Command, Content, SandboxError};
use serde_json::json;

use crate::lab::{Lab, sh, shell};
use crate::snapshots::copy_of;

#[tokio::test]
async fn only_the_system_folders_are_visible_and_root_is_not_the_hosts() {
    let test = async |lab: &Lab| {
        lab.sandboxes.check(SandboxKind::NoImage).await.unwrap();
        let sandbox = lab.start().await;
        let seen =
            sh(&sandbox, "ls -A /root; ls /home /etc/shadow || true; touch /usr/new || unshare -U true || id -u").await;
        assert_eq!(seen, "0\n");
        assert!(matches!(
            sandbox.put(None, "/usr/new", Content::Bytes("".into())).await,
            Err(SandboxError::Refused(_))
        ));

        // The host's root owns /usr. If that were the user inside, it would show as 0.
        assert_eq!(std::fs::metadata("/usr").unwrap().uid(), 0);
        assert_ne!(sh(&sandbox, "stat -c %u /usr").await, "0\n");
    };
    Lab::bubblewrap().test(test).await;
}

#[tokio::test]
async fn what_it_cannot_do_is_refused_or_reported() {
    let test = async |lab: &Lab| {
        let with_services = lab.try_start(json!({"services": {"db": {"image": "db"}}})).await;
        assert!(matches!(with_services, Err(SandboxError::Refused(_))));
        let sandbox = lab.start_with(json!({"cpus": 1})).await;
        assert!(sandbox.warnings()[0].contains("cpus"));
        let switched = sandbox.exec(Command { user: Some("1000".into()), ..shell("true") }).await;
        assert!(matches!(switched, Err(SandboxError::Refused(_))));
    };
    Lab::bubblewrap().test(test).await;
}

#[tokio::test]
async fn moving_a_mount_does_not_get_the_agent_out_of_being_scored() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start().await;
        sh(&sandbox, "echo 42 > answer; mv /etc /tests").await;
        sandbox.make_output_folder(&mut shell(""), "/tests").await.unwrap();
        assert_eq!(sh(&copy_of(lab, &sandbox, json!({})).await, "cat answer").await, "42\n");
    };
    Lab::bubblewrap().test(test).await;
}

#[tokio::test]
async fn the_operator_can_share_the_hosts_network() {
    let test = async |lab: &Lab| {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let sandbox = lab.start_with(json!({"network": "public"})).await;
        sh(&sandbox, &format!("echo > /dev/tcp/localhost/{}", server.local_addr().unwrap().port())).await;
    };
    let policy = Policy { share_host_network: true, ..Policy::default() }.for_embedded();
    Lab::bubblewrap().with_policy(policy).test(test).await;
}
