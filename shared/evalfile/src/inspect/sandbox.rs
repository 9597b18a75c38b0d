//! An Inspect task's Compose file as a sandbox: the default service is the main container.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use evalq_core::plan::{Network, SandboxSpec, Service};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::harbor::read_services;
use crate::text::{shell_word, shell_words};

const START: &str = include_str!("start.sh");
/// A sandbox has no ports on the host, and its containers are neither stopped nor restarted.
const IGNORED_KEYS: [&str; 3] = ["ports", "restart", "stop_grace_period"];

#[derive(Debug, Deserialize)]
pub(super) struct Compose {
    /// Absolute.
    file: PathBuf,
    /// `None` for Inspect's `local` sandbox.
    compose: Option<Map<String, Value>>,
    /// The sample's metadata that the file refers to.
    variables: IndexMap<String, String>,
    /// The default one comes first.
    services: Vec<String>,
}

impl Compose {
    pub fn sandbox(&self, pass_env: &[String]) -> Result<SandboxSpec, Diagnostics> {
        let Some(mut document) = self.compose.clone() else { return Ok(SandboxSpec::default()) };
        let refuse = |message: String| Diagnostic::in_file(self.file.display(), message);
        let declared = document.shift_remove("networks").unwrap_or_default();
        let mut networks = Vec::new();
        let services = document.get_mut("services").and_then(Value::as_object_mut);
        for service in services.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut) {
            networks.push(take_networks(service, &declared).map_err(refuse)?);
            service.retain(|key, value| !IGNORED_KEYS.contains(&key.as_str()) && !is_usual_platform(key, value));
            self.root_build_context(service);
            if ["volumes", "tmpfs"].iter().any(|key| service.get(*key).is_some_and(|mounts| *mounts != json!([]))) {
                return Err(refuse("evalq does not support `volumes` or `tmpfs` in an Inspect task".into()).into());
            }
        }
        networks.dedup();
        let Ok([(network, _)]) = <[_; 1]>::try_from(networks) else {
            return Err(refuse("evalq does not support services that are on different networks".into()).into());
        };

        let in_file = |found| Diagnostic { file: Some(self.file.display().to_string()), ..found };
        let (mut services, pass_env) = read_services(document.into(), self.variables.clone(), pass_env)
            .map_err(|all| Diagnostics(all.0.into_iter().map(in_file).collect()))?;
        let default = self.services.first().cloned().unwrap_or_default();
        let main = services.shift_remove(&default).unwrap_or_default();
        if services.contains_key("main") {
            return Err(refuse("evalq does not support a service named `main` that is not the default".into()).into());
        } else if services.values().any(|service| service.depends_on.contains(&default)) {
            return Err(refuse(format!("evalq does not support a service that starts after `{default}`")).into());
        }
        let setup = Some(start(&main));
        let workdir = main.workdir.clone().or(Some(".".into()));
        Ok(SandboxSpec { workdir, network, services, setup, pass_env, ..SandboxSpec::with_main_container(main) })
    }

    /// Makes a build's context relative to the root.
    fn root_build_context(&self, service: &mut Map<String, Value>) {
        let context = match service.get_mut("build") {
            Some(Value::Object(build)) => build.entry("context").or_insert(json!(".")),
            Some(context) => context,
            None => return,
        };
        if let Some(path) = context.as_str().filter(|path| !path.contains(':')) {
            let whole = self.file.parent().unwrap_or(Path::new("/")).join(path);
            let parts: PathBuf = whole.components().filter(|part| *part != Component::RootDir).collect();
            *context = parts.to_string_lossy().into();
        }
    }
}

fn is_usual_platform(key: &str, value: &Value) -> bool {
    key == "platform" && value == if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" }
}

/// Whether the service reaches the internet, and the networks that it is on.
fn take_networks(service: &mut Map<String, Value>, declared: &Value) -> Result<(Network, BTreeSet<String>), String> {
    match service.shift_remove("network_mode").as_ref().and_then(Value::as_str) {
        Some("none") => return Ok((Network::None, BTreeSet::new())),
        Some("bridge") | None => {}
        Some(mode) => return Err(format!("evalq does not support `network_mode: {mode}`")),
    }
    let has_settings = |settings: &Value| settings.as_object().is_some_and(|settings| !settings.is_empty());
    let names: BTreeSet<String> = match service.shift_remove("networks") {
        Some(Value::Object(map)) if map.values().any(has_settings) => {
            return Err("evalq does not support a service's own aliases or addresses".into());
        }
        Some(Value::Object(map)) => map.into_iter().map(|(name, _)| name).collect(),
        Some(list) => serde_json::from_value(list).map_err(|error| format!("`networks`: {error}"))?,
        None => ["default".into()].into(),
    };
    if let Some(name) = names.iter().find(|name| declared[name]["external"] == true) {
        return Err(format!("evalq does not support the external network `{name}`"));
    }
    let is_closed = names.iter().all(|name| declared[name]["internal"] == true);
    Ok((if is_closed { Network::None } else { Network::Public }, names))
}

/// As in Compose, a new entrypoint also drops the image's command.
fn start(main: &Service) -> String {
    let line = |words: &Option<Vec<String>>, usual: &str| {
        words.as_ref().map_or(usual.into(), |words| shell_word(&shell_words(words)))
    };
    let entrypoint = line(&main.entrypoint, "${EVALQ_ENTRYPOINT-}");
    let command = line(&main.command, if main.entrypoint.is_some() { "" } else { "${EVALQ_COMMAND-}" });
    format!("entrypoint={entrypoint} command={command}\n{START}")
}
