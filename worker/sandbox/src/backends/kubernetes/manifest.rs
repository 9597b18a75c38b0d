//! The pods that evalq asks for, as JSON. They hold nothing of an eval but its images, mounts and limits.

use evalq_core::plan::{Programs, Size};
use evalq_core::runtime::KubernetesSettings;
use evalq_guest::network::RESOLVER;
use evalq_guest::pod::{IDLE_FLAG, LISTEN_FLAG};
use evalq_guest::protocol::{PRIVATE_FOLDER_CAPABILITY, SCRATCH};
use serde_json::{Value, json};

use super::guest_files;
use super::images::Reference;
use super::plans::{Container, Requests};
use crate::backends::bubblewrap::NOBODY;
use crate::backends::container::{Connection, ContainerPlan};
use crate::guest::{GUEST_FOLDER, HOSTNAME, SCRATCH_SIZE, SHARED_MEMORY};

pub const NAME_LABEL: &str = "app.kubernetes.io/name";
pub const SANDBOX: &str = "evalq-sandbox";
/// The container that carries the channels.
pub const RELAY: &str = "relay";
/// The guest is built for the worker's, and runs on no other node.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const GUEST_VOLUME: &str = "guest";
/// For a container that runs only the guest's program. Files that it writes count as cache, which can be given back.
const HELPER_MEMORY: (&str, &str) = ("16Mi", "256Mi");

/// One pod, as it is put together.
pub struct Manifest(pub Value);

pub fn guest_program() -> String {
    format!("{GUEST_FOLDER}/guest")
}

impl Manifest {
    /// With only the relay, which runs as the image's own user and in its folder.
    pub fn new(settings: &KubernetesSettings, labels: &[(&str, &str)], image: &Reference) -> Self {
        let mut all_labels = json!(settings.labels);
        labels.iter().chain([&(NAME_LABEL, SANDBOX)]).for_each(|&(key, value)| all_labels[key] = json!(value));
        let mut nodes = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": ARCHITECTURE});
        settings.node_selector.iter().for_each(|(key, value)| nodes[key] = json!(value));
        let mut relay = container(RELAY, image, &[IDLE_FLAG]);
        relay["securityContext"] = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        Self(json!({
            "metadata": {"labels": all_labels, "annotations": settings.annotations},
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "hostname": HOSTNAME,
                "dnsPolicy": "None",
                "dnsConfig": {"nameservers": [RESOLVER]},
                "securityContext": {
                    "seccompProfile": {"type": "RuntimeDefault"},
                    // As Docker sets it.
                    "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
                },
                "hostUsers": settings.user_namespaces.then_some(false),
                "runtimeClassName": settings.runtime_class,
                "priorityClassName": settings.priority_class,
                "nodeSelector": nodes,
                "tolerations": settings.tolerations,
                "imagePullSecrets": Vec::from_iter(settings.pull_secrets.iter().map(|name| json!({"name": name}))),
                "initContainers": [],
                "containers": [relay],
                "volumes": [{"name": GUEST_VOLUME, "projected": guest_files::projection()}],
            },
        }))
    }

    /// Makes the relay depend on nothing in the image.
    pub fn for_sandbox(mut self, hostname: &str) -> Self {
        self.0["spec"]["hostname"] = json!(hostname);
        let relay = &mut self.0["spec"]["containers"][0];
        (relay["securityContext"]["runAsUser"], relay["workingDir"]) = (json!(NOBODY), json!("/"));
        self
    }

    /// `limit` puts it in memory.
    pub fn add_volume(&mut self, name: &str, limit: Option<u64>) {
        let source = limit.map_or(json!({}), |bytes| json!({"medium": "Memory", "sizeLimit": bytes.to_string()}));
        push(&mut self.0["spec"]["volumes"], json!({"name": name, "emptyDir": source}));
    }

    /// A guest that ends before the others start.
    pub fn add_init_guest(&mut self, name: &str, image: &Reference, connection: Connection, mounts: Vec<Value>) {
        let guest = self.guest(name, image, connection, mounts);
        push(&mut self.0["spec"]["initContainers"], guest);
    }

    pub fn add_guest(&mut self, container: &Container, settings: &KubernetesSettings, mut mounts: Vec<Value>) {
        let Container { name, image, plan, connection, requests } = container;
        // The pod's own `/dev/shm` is shared by its containers.
        mounts.push(self.in_memory(&format!("{name}-shm"), "/dev/shm", SHARED_MEMORY));
        if plan.programs.is_some() {
            mounts.push(self.in_memory("agent-state", Programs::STATE, Programs::STATE_SIZE));
        }
        let mut guest = self.guest(name, &image.pinned, *connection, mounts);
        guest["resources"] = resources(plan, *requests, settings);
        guest["securityContext"]["allowPrivilegeEscalation"] = json!(plan.has_setuid);
        push(&mut self.0["spec"]["containers"], guest);
    }

    fn guest(&mut self, name: &str, image: &Reference, connection: Connection, mounts: Vec<Value>) -> Value {
        // The guest gives these up before it runs anything.
        let (added, dropped): (&[_], &[_]) = match connection {
            Connection::None => (&["NET_ADMIN"], &["MKNOD", "NET_RAW"]),
            Connection::Filter => (&["NET_ADMIN", "NET_RAW"], &["MKNOD"]),
            Connection::Neighbours(_) => (&["NET_ADMIN", "NET_RAW", "SYS_ADMIN"], &["MKNOD"]),
        };
        let added = [added, &[PRIVATE_FOLDER_CAPABILITY.trim_start_matches("CAP_")]].concat();
        let mut guest = container(name, image, &[LISTEN_FLAG, name]);
        guest["workingDir"] = json!("/");
        guest["securityContext"] = json!({
            "runAsUser": 0,
            "runAsGroup": 0,
            "allowPrivilegeEscalation": false,
            "capabilities": {"add": added, "drop": dropped},
        });
        let scratch = self.in_memory(&format!("{name}-scratch"), SCRATCH, SCRATCH_SIZE as u64);
        [scratch].into_iter().chain(mounts).for_each(|mount| push(&mut guest["volumeMounts"], mount));
        guest
    }

    /// Adds a volume, and gives its mount.
    fn in_memory(&mut self, name: &str, target: &str, limit: u64) -> Value {
        self.add_volume(name, Some(limit));
        json!({"name": name, "mountPath": target})
    }
}

fn container(name: &str, image: &Reference, arguments: &[&str]) -> Value {
    json!({
        "name": name,
        "image": image.name,
        "imagePullPolicy": if image.may_pull { "IfNotPresent" } else { "Never" },
        "command": [guest_program()],
        "args": arguments,
        "resources": {"requests": {"cpu": "10m", "memory": HELPER_MEMORY.0}, "limits": {"memory": HELPER_MEMORY.1}},
        "volumeMounts": [{"name": GUEST_VOLUME, "mountPath": GUEST_FOLDER, "readOnly": true}],
    })
}

/// `disk` is no limit here. The kubelet would evict the pod, and the guest has to blame the agent and keep its files.
fn resources(plan: &ContainerPlan, asked: Requests, settings: &KubernetesSettings) -> Value {
    let millicores = |cpus: f64| format!("{}m", (cpus * 1000.0).ceil());
    let cpus = asked.cpus.unwrap_or(settings.cpu_request).min(plan.limits.cpus.unwrap_or(f64::INFINITY));
    let memory = asked.memory.unwrap_or(settings.memory_request).0.min(plan.limits.memory);
    let mut resources = json!({
        "requests": {"cpu": millicores(cpus), "memory": memory.to_string()},
        "limits": {"memory": plan.limits.memory.to_string()},
    });
    if let Some(cpus) = plan.limits.cpus {
        resources["limits"]["cpu"] = json!(millicores(cpus));
    }
    if let Some(Size(bytes)) = asked.disk {
        resources["requests"]["ephemeral-storage"] = json!(bytes.to_string());
    }
    resources
}

/// Keeps the limits.
pub fn request_nothing(pod: &mut Value) {
    for list in ["initContainers", "containers"] {
        for container in pod["spec"][list].as_array_mut().into_iter().flatten() {
            container["resources"]["requests"] = json!({"cpu": "0", "memory": "0"});
        }
    }
}

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().into_iter().for_each(|list| list.push(item.clone()));
}
