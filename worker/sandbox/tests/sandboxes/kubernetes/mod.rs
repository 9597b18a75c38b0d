//! What is particular to pods. `scripts/check-kubernetes suite` starts a node and runs these, with the common tests.

mod cluster;
mod contents;

use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::lab::Lab;

/// Fails unless scripts/kubernetes has started this, so that no test touches another cluster.
pub fn node_address() -> String {
    std::env::var("NODE_ADDRESS").expect("run these tests with `scripts/check-kubernetes suite`")
}

async fn run(program: &str, arguments: &[&str], input: &str) -> String {
    let mut command = Command::new(program);
    let mut child =
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    assert!(output.status.success(), "{program} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

async fn kubectl(words: &str) -> String {
    run("kubectl", &Vec::from_iter(words.split(' ')), "").await
}

/// Those of the lab's sandboxes.
pub async fn pods(lab: &Lab) -> Vec<Value> {
    let listed = kubectl(&format!("get pods --all-namespaces -l evalq.run={} -o json", lab.run)).await;
    serde_json::from_value(serde_json::from_str::<Value>(&listed).unwrap()["items"].take()).unwrap()
}

pub fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

pub async fn copy_to_node(image: &str) {
    run("bash", &["-o", "pipefail", "-c", "docker save \"$0\" | ctr images import -", image], "").await;
}
