use evalq_core::plan::{Network, SandboxKind, SandboxSpec};
use serde_json::{Value, from_value, json};

use super::*;

fn sandbox(compose: Value) -> Result<SandboxSpec, String> {
    let variables = json!({"SAMPLE_METADATA_TAG": "7"});
    let found =
        json!({"file": "/evals/a/compose.yaml", "compose": compose, "variables": variables, "services": ["box"]});
    from_value::<Compose>(found).unwrap().sandbox(&[]).map_err(|refusals| refusals.to_string())
}

#[test]
fn a_task_is_told_from_an_eval_by_its_name() {
    for task in ["task.py", "a/b/task.py@name", "inspect_evals/gsm8k"] {
        assert!(names_a_task(Path::new(task)), "{task}");
    }
    for other in ["eval.yaml", "a/eval.yaml", "tasks", "src/inspect", "a/b/c", "me@home/eval.json", "./tasks"] {
        assert!(!names_a_task(Path::new(other)), "{other}");
    }
}

#[test]
fn the_default_service_is_the_main_container() {
    let services = json!({
        "db": {"image": "redis:${SAMPLE_METADATA_TAG}", "networks": ["inner"], "restart": "always"},
        "box": {"build": {"context": "../image"}, "x-default": true, "command": "serve 'a b'", "networks": ["inner"]},
    });
    let spec = sandbox(json!({"services": services, "networks": {"inner": {"internal": true}}})).unwrap();
    assert_eq!((spec.build.as_deref(), spec.network), (Some("./evals/a/../image"), Network::None));
    assert_eq!(spec.services["db"].image.as_deref(), Some("redis:7"));
    assert!(spec.setup.unwrap().starts_with(r#"entrypoint=${EVALQ_ENTRYPOINT-} command="serve 'a b'""#));
    assert_eq!(sandbox(json!({"services": {"box": {"image": "a"}}})).unwrap().network, Network::Public);
    assert_eq!(sandbox(Value::Null).unwrap().kind(), SandboxKind::NoImage);
}

#[test]
fn what_a_sandbox_cannot_do_is_refused_by_name() {
    for (other, cause) in [
        (json!({"image": "b", "network_mode": "none"}), "different networks"),
        (json!({"image": "b", "network_mode": "host"}), "network_mode: host"),
        (json!({"image": "b", "networks": {"default": {"aliases": ["c"]}}}), "aliases"),
        (json!({"image": "b", "privileged": true}), "privileged"),
        (json!({"image": "b", "depends_on": ["box"]}), "starts after `box`"),
        (json!({"image": "b", "environment": ["KEY=$SECRET"]}), "--pass-env SECRET"),
    ] {
        let refusal = sandbox(json!({"services": {"box": {"image": "a"}, "other": other}})).unwrap_err();
        assert!(refusal.starts_with("/evals/a/compose.yaml") && refusal.contains(cause), "{refusal}");
    }
}
