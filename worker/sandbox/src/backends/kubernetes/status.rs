//! Reads a pod's status: whether to go on waiting for it, and whose fault it is when a container has ended.

use serde_json::Value;

use crate::error::SandboxError;

/// A container's exit code after SIGKILL.
const KILLED: i64 = 137;
pub const NOT_ON_NODE: &str = "is not on the node, and may not be pulled";
/// Registries and runtimes have no common code for an image that cannot be had.
const REFUSED_PULLS: [&str; 7] = [
    "not found",
    "manifest unknown",
    "denied",
    "unauthorized",
    "authorization failed",
    "403 forbidden",
    "no match for",
];

#[derive(Debug)]
pub enum Progress {
    /// With the scheduler's reason, once it has one.
    Unscheduled(Option<String>),
    /// The node had no room after all, so it takes another pod.
    Rejected,
    Starting,
    Running,
    Failed(SandboxError),
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn condition<'a>(pod: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&pod["status"]["conditions"]).find(|condition| condition["type"] == kind)
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    ["initContainerStatuses", "containerStatuses"].into_iter().flat_map(|list| items(&pod["status"][list]))
}

pub fn container<'a>(pod: &'a Value, name: &str) -> &'a Value {
    containers(pod).find(|container| container["name"] == name).unwrap_or(&Value::Null)
}

/// Towards these containers running.
pub fn progress(pod: &Value, names: &[&str]) -> Progress {
    if text(&pod["status"]["reason"]).starts_with("OutOf") {
        return Progress::Rejected;
    }
    if let Some(error) = disruption(pod).or_else(|| containers(pod).find_map(failure_to_start)) {
        return Progress::Failed(error);
    }
    if names.iter().all(|name| container(pod, name)["state"]["running"].is_object()) {
        return Progress::Running;
    }
    if let Some(error) = names.iter().find_map(|name| ending(pod, name)) {
        return Progress::Failed(error);
    }
    match pod["spec"]["nodeName"].as_str() {
        Some(_) => Progress::Starting,
        None => Progress::Unscheduled(condition(pod, "PodScheduled").map(|it| text(&it["message"]).into())),
    }
}

/// `None` while nothing shows that the container has ended.
pub fn ending(pod: &Value, name: &str) -> Option<SandboxError> {
    let ended = &container(pod, name)["state"]["terminated"];
    // The reason is also `OOMKilled` if any command was killed earlier, so these come first.
    disruption(pod).or_else(|| {
        Some(match (ended["exitCode"].as_i64()?, text(&ended["reason"])) {
            (KILLED, "OOMKilled") => SandboxError::Broken("the sandbox ran out of memory".into()),
            (0 | 255 | KILLED, _) => lost(),
            (code, _) => SandboxError::infrastructure(format!("the sandbox crashed with exit code {code}")),
        })
    })
}

/// A node that lacks an image which another had is no reason to refuse a trial.
pub fn after_pinning(error: SandboxError) -> SandboxError {
    match error {
        SandboxError::Refused(why) if why.ends_with(NOT_ON_NODE) => SandboxError::infrastructure(why),
        other => other,
    }
}

pub fn lost() -> SandboxError {
    SandboxError::infrastructure("the connection to the sandbox's pod was lost")
}

pub fn deleted() -> SandboxError {
    SandboxError::infrastructure("the sandbox's pod was deleted from outside")
}

/// What the cluster did to the whole pod.
fn disruption(pod: &Value) -> Option<SandboxError> {
    let marked = condition(pod, "DisruptionTarget").filter(|condition| condition["status"] == "True");
    let failed = Some(&pod["status"]).filter(|status| status["phase"] == "Failed" && status["reason"].is_string());
    match failed.or(marked).map(|cause| (text(&cause["reason"]), text(&cause["message"]))) {
        Some((reason, message)) => {
            Some(SandboxError::infrastructure(format!("the sandbox's pod was evicted ({reason}): {message}")))
        }
        None => pod["metadata"]["deletionTimestamp"].is_string().then(deleted),
    }
}

fn failure_to_start(container: &Value) -> Option<SandboxError> {
    let (image, state) = (text(&container["image"]), &container["state"]);
    let cause = Some(&state["terminated"]).filter(|ended| ended["exitCode"].as_i64().is_some_and(|code| code != 0));
    let (reason, message) = cause.or(state.get("waiting")).map(|it| (text(&it["reason"]), text(&it["message"])))?;
    let said = |words: &&str| message.to_lowercase().contains(words);
    let refused = |why: &str| Some(SandboxError::Refused(format!("the image {image} {why}")));
    match reason {
        "" | "ContainerCreating" | "PodInitializing" if cause.is_none() => None,
        "InvalidImageName" => Some(SandboxError::Refused(format!("`{image}` is not the name of an image"))),
        "ErrImageNeverPull" => refused(NOT_ON_NODE),
        "ErrImagePull" | "ImagePullBackOff" if REFUSED_PULLS.iter().any(said) => {
            refused(&format!("cannot be pulled: {message}"))
        }
        // The kubelet limits its own pulls, and tries again.
        "ErrImagePull" | "ImagePullBackOff" if said(&"qps exceeded") => None,
        _ => {
            let code = cause.map(|ended| format!(", exit code {}", ended["exitCode"])).unwrap_or_default();
            Some(SandboxError::infrastructure(format!(
                "a container of {image} did not start ({reason}{code}): {message}"
            )))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(state: Value) -> Value {
        let status = json!({"containerStatuses": [{"name": "main", "image": "app", "state": state}]});
        json!({"metadata": {}, "spec": {"nodeName": "node"}, "status": status})
    }

    #[test]
    fn only_a_kill_for_memory_in_a_pod_that_was_left_alone_is_the_agents() {
        let ended = |code, reason| pod(json!({"terminated": {"exitCode": code, "reason": reason}}));
        assert!(matches!(ending(&ended(137, "OOMKilled"), "main"), Some(SandboxError::Broken(_))));
        assert!(ending(&pod(json!({"running": {}})), "main").is_none());

        let [mut evicted, mut preempted, mut removed] = [(); 3].map(|()| ended(137, "OOMKilled"));
        (evicted["status"]["phase"], evicted["status"]["reason"]) = (json!("Failed"), json!("Evicted"));
        preempted["status"]["conditions"] = json!([{"type": "DisruptionTarget", "status": "True"}]);
        removed["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
        for pod in [evicted, preempted, removed, ended(0, "OOMKilled"), ended(137, "Error"), ended(1, "Error")] {
            assert!(matches!(ending(&pod, "main"), Some(SandboxError::Infrastructure(_))), "{pod}");
        }
    }

    #[test]
    fn a_pull_is_refused_only_if_the_registry_has_said_no() {
        let after =
            |message| progress(&pod(json!({"waiting": {"reason": "ErrImagePull", "message": message}})), &["main"]);
        assert!(matches!(after("app:latest: not found"), Progress::Failed(SandboxError::Refused(_))));
        assert!(matches!(after("connection refused"), Progress::Failed(SandboxError::Infrastructure(_))));
        assert!(matches!(after("pull QPS exceeded"), Progress::Starting));
    }

    #[test]
    fn a_node_that_turns_out_to_be_full_is_no_failure() {
        let rejected = json!({"status": {"phase": "Failed", "reason": "OutOfmemory"}});
        assert!(matches!(progress(&rejected, &["main"]), Progress::Rejected));
    }
}
