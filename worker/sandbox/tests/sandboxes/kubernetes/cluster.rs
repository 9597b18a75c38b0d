//! What the cluster does to a pod, and what a pod may do to the cluster.

use evalq_core::plan::SandboxKind;
use evalq_sandbox::{MemoryAccount, SandboxError};
use serde_json::{Value, from_value, json};

use super::{kubectl, name, node_address, pods, run};
use crate::lab::{Lab, MIB, sh, shell, test_image, until, until_exists};

fn lab_with(settings: Value) -> Lab {
    Lab::kubernetes_with(from_value(settings).unwrap())
}

async fn has_unschedulable_pod(lab: &Lab) -> bool {
    pods(lab).await.iter().any(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pod_has_the_operators_settings_and_nothing_secret() {
    let class =
        json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "own"}, "handler": "runc"});
    let toleration = json!({"key": "evalq/only", "operator": "Exists", "effect": "NoSchedule"});
    let settings = json!({
        "runtime_class": "own", "node_selector": {"kubernetes.io/hostname": "localhost"}, "tolerations": [toleration],
        "pull_secrets": ["login"], "labels": {"team": "a"}, "cpu_request": 0.05,
    });
    let test = async |lab: &Lab| {
        let missing = lab.sandboxes.check(SandboxKind::Image).await.unwrap_err().to_string();
        assert!(missing.contains("RuntimeClass"), "{missing}");
        run("kubectl", &["create", "-f", "-"], &class.to_string()).await;
        lab.sandboxes.check(SandboxKind::Image).await.unwrap();

        let sandbox = lab.start_with(json!({"memory": 64 * MIB, "disk": 9 * MIB, "env": {"KEY": "private"}})).await;
        let seen =
            sh(&sandbox, "echo $KEY; env | grep KUBERNETES || ls /run/secrets || head -c23 /proc/1/cmdline").await;
        assert_eq!(seen, "private\n/dev/.evalq-guest/guest");
        let pod = pods(lab).await.remove(0);
        let logs = kubectl(&format!("logs --all-containers {}", name(&pod))).await;
        assert!(logs.is_empty() && !pod.to_string().contains("private"), "{logs}");

        let (spec, mut nodes) = (&pod["spec"], settings["node_selector"].clone());
        nodes["kubernetes.io/os"] = json!("linux");
        nodes["kubernetes.io/arch"] =
            kubectl("get node localhost -o jsonpath={.status.nodeInfo.architecture}").await.into();
        assert_eq!(
            json!([spec["runtimeClassName"], spec["nodeSelector"], spec["tolerations"][0], spec["imagePullSecrets"]]),
            json!(["own", nodes, toleration, [{"name": "login"}]])
        );
        assert_eq!(pod["metadata"]["labels"]["team"], "a");
        let requests = json!({"cpu": "50m", "memory": "67108864", "ephemeral-storage": "9437184"});
        assert_eq!(spec["containers"][1]["resources"], json!({"requests": requests, "limits": {"memory": "67108864"}}));
    };
    lab_with(settings.clone()).test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_sandbox_cannot_reach_what_any_other_pod_can() {
    let server = std::net::TcpListener::bind((node_address(), 0)).unwrap();
    let probe = format!(
        "import socket
for interface in [b'', b'eth0']:
    link = socket.socket()
    link.settimeout(5), link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface)
    print(link.connect_ex(('{}', {})) == 0)",
        node_address(),
        server.local_addr().unwrap().port()
    );
    let test = async |lab: &Lab| {
        let image = test_image();
        let plain = ["run", "plain", "--image", &image, "--image-pull-policy=Never", "--restart=Never", "--"];
        run("kubectl", &[&plain[..], &["python3", "-c", &probe]].concat(), "").await;
        kubectl("wait pod/plain --for jsonpath={.status.phase}=Succeeded --timeout 300s").await;
        assert_eq!(kubectl("logs plain").await, "True\nTrue");

        let services = json!({"idle": {"image": image, "command": ["sleep", "987"]}});
        for spec in [json!({}), json!({"network": "public"}), json!({"services": services})] {
            let sandbox = lab.start_with(spec).await;
            assert_eq!(sh(&sandbox, &format!("python3 - <<END\n{probe}\nEND")).await, "False\nFalse\n");
            // NET_ADMIN, NET_RAW and SYS_ADMIN, in each set of each thread.
            let sets = "sed -n 's/^Cap.*\\s//p' /proc/{1/task/*,self}/status";
            assert_eq!(
                sh(&sandbox, &format!("for set in $({sets}); do echo $((0x$set & 0x203000)); done | uniq")).await,
                "0\n"
            );
        }
    };
    Lab::kubernetes().test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pod_waits_for_a_node() {
    let test = async |lab: &Lab| {
        kubectl("label node localhost evalq-test=open").await;
        lab.sandboxes.pin(&test_image()).await.unwrap();
        kubectl("label node localhost evalq-test-").await;
        let open = async {
            until(async || has_unschedulable_pod(lab).await).await;
            kubectl("label node localhost evalq-test=open").await;
        };
        sh(&tokio::join!(lab.start(), open).0, "true").await;
    };
    lab_with(json!({"node_selector": {"evalq-test": "open"}})).test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pod_waits_for_its_quota() {
    let test = async |lab: &Lab| {
        kubectl("create namespace small").await;
        kubectl("-n small create quota one --hard pods=1").await;
        kubectl("-n small wait quota/one --for jsonpath={.status.hard.pods}=1").await;
        kubectl("-n small wait serviceaccount/default --for create").await;
        let work = async || sh(&lab.start().await, "echo ran").await;
        assert_eq!(<[_; 2]>::from(tokio::join!(work(), work())), ["ran\n"; 2]);
        lab.sandboxes.drain().await;
        assert_eq!(kubectl("-n small get pods,jobs -o name").await, "");
    };
    lab_with(json!({"namespace": "small"})).test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_trials_second_sandbox_does_not_wait_for_its_first() {
    let test = async |lab: &Lab| {
        let memory = kubectl("get node localhost -o jsonpath={.status.allocatable.memory}").await;
        let over_half = memory.trim_end_matches("Ki").parse::<u64>().unwrap() * 600;
        let (trial, spec) = (MemoryAccount::default(), json!({"image": test_image(), "memory": over_half}));
        let spec = from_value(spec).unwrap();
        let _first = lab.sandboxes.start_for(&trial, &lab.run, &spec).await.unwrap();
        let second = lab.sandboxes.start_for(&trial, &lab.run, &spec);
        sh(&tokio::join!(second, until(async || has_unschedulable_pod(lab).await)).0.unwrap(), "true").await;
    };
    Lab::kubernetes().test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pod_ends_with_its_channel_and_a_sweep_then_removes_it() {
    let test = async |lab: &Lab| {
        let sandbox = lab.start().await;
        let pod = pods(lab).await.remove(0);
        lab.sandboxes.sweep().await;
        sh(&sandbox, "true").await;
        let in_relay = format!("exec {} -c relay --", name(&pod));
        let relay = kubectl(&format!("{in_relay} pgrep -f connect")).await;
        // The container may end before the answer is out.
        let words = format!("{in_relay} kill {relay}");
        tokio::process::Command::new("kubectl").args(words.split(' ')).output().await.unwrap();
        let lost = sandbox.exec(shell("sleep 987")).await;
        assert!(matches!(lost, Err(SandboxError::Infrastructure(_))), "{lost:?}");
        until(async || {
            lab.sandboxes.sweep().await;
            pods(lab).await.is_empty()
        })
        .await;
    };
    Lab::kubernetes().test(test).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn an_eviction_or_a_deletion_is_an_infrastructure_error() {
    for cause in ["evicted", "deleted"] {
        let test = async |lab: &Lab| {
            let sandbox = lab.start_with(json!({"memory": 32 * MIB})).await;
            // An earlier shortage of memory must not shift the blame to the agent.
            sandbox.exec(shell("python3 -c 'b\"x\" * 99_000_000'")).await.unwrap();
            let pod = pods(lab).await.remove(0);
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(&pod)}});
            let path = format!("/api/v1/namespaces/default/pods/{}/eviction", name(&pod));
            let remove = async {
                until_exists(&sandbox, "begun").await;
                match cause {
                    "evicted" => run("kubectl", &["create", "--raw", &path, "-f", "-"], &eviction.to_string()).await,
                    _ => kubectl(&format!("delete pod --force {}", name(&pod))).await,
                }
            };
            let running = tokio::join!(sandbox.exec(shell("touch begun; sleep 987")), remove).0;
            assert!(
                matches!(&running, Err(SandboxError::Infrastructure(why)) if why.to_string().contains(cause)),
                "{running:?}"
            );
        };
        Lab::kubernetes().test(test).await;
    }
}
