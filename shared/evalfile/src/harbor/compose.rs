//! A task's Compose file: `main` becomes the sandbox and the rest its services. A key with no equivalent is refused.

use std::path::Path;

use evalq_core::diagnostics::{Diagnostics, excerpt};
use evalq_core::files::asset_name;
use evalq_core::plan::{BuildOptions, Healthcheck, SandboxSpec, Service, Template, Volume};
use indexmap::IndexMap;
use serde_json::Value;

use super::environment::COMPOSE_FILE;
use super::literal;
use super::mounts::within;
use super::section::{Collector, Section};
use super::task::TaskFolder;
use super::variables::{Variables, env_value, plain};
use crate::dataset::text_of;
use crate::spec::{Format, Places};
use crate::text::{shell_word, shell_words};

const MAIN: &str = "main";
/// The volumes that stand for Harbor's log folders on its host, and their places in `main`.
pub(super) const LOG_VOLUMES: [(&str, &str); 3] =
    [("harbor-agent", "/logs/agent"), ("harbor-artifacts", "/logs/artifacts"), ("harbor-verifier", "/logs/verifier")];
/// Those of Harbor's variables that have a meaning here. The log folders are made in every sandbox.
const HARBOR_VARIABLES: [(&str, &str); 9] = [
    ("CONTEXT_DIR", "."),
    ("MAIN_IMAGE_NAME", "main"),
    ("TEST_DIR", "/tests"),
    ("HOST_AGENT_LOGS_PATH", LOG_VOLUMES[0].0),
    ("HOST_ARTIFACTS_PATH", LOG_VOLUMES[1].0),
    ("HOST_VERIFIER_LOGS_PATH", LOG_VOLUMES[2].0),
    ("ENV_AGENT_LOGS_PATH", "/logs/agent"),
    ("ENV_ARTIFACTS_PATH", "/logs/artifacts"),
    ("ENV_VERIFIER_LOGS_PATH", "/logs/verifier"),
];
/// What these ask for holds anyway, or only matters to a person on the host.
const IGNORED_KEYS: [&str; 7] = ["expose", "init", "labels", "ports", "pull_policy", "stdin_open", "tty"];

pub(super) struct Compose<'a, 'b> {
    pub task: &'b TaskFolder<'a>,
    pub folder: &'b str,
    pub variables: IndexMap<String, String>,
}

impl TaskFolder<'_> {
    /// `env` is the task's own, which Compose can refer to.
    pub fn compose(&self, folder: &str, env: &IndexMap<String, String>) -> SandboxSpec {
        let Some(mut file) = self.document(&format!("{folder}/{COMPOSE_FILE}"), Format::Yaml) else {
            return SandboxSpec::default();
        };
        let of_harbor = HARBOR_VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let (given, dotenv) = (env.clone().into_iter().chain(of_harbor).collect(), format!("{folder}/.env"));
        let mut variables = if self.path(&dotenv).is_file() { self.env_file(&dotenv, &given) } else { IndexMap::new() };
        variables.extend(given);
        let compose = Compose { task: self, folder, variables };
        let mut services = file.section("services");
        require_one_network(file.section("networks"), &mut services);
        let mut sandbox = compose.main(services.section(MAIN));
        for name in services.keys() {
            sandbox.services.insert(name.clone(), compose.service(&name, services.section(&name)));
        }
        share_logs(&mut sandbox, &services);
        let mut volumes = file.section("volumes");
        for name in volumes.keys() {
            let mut volume = volumes.section(&name);
            volume.refuse("external", "a volume of the host's");
            volume.fields.retain(|key, value| key != "driver" || value != "local");
            volume.ignore(&["name", "labels"]);
            volume.refuse_rest();
        }
        file.ignore(&["version", "name"]);
        file.refuse_rest();
        sandbox
    }
}

/// For a Compose file that is not Harbor's, whose build contexts start at the root. Gives all of its services, and
/// those of `pass_env` that they read.
pub(crate) fn read_services(
    document: Value,
    variables: IndexMap<String, String>,
    pass_env: &[String],
) -> Result<(IndexMap<String, Service>, Vec<String>), Diagnostics> {
    let (found, read_file) = (Collector::default(), &|path: &str, _| Err(format!("`{path}` cannot be read")));
    let collector = &found;
    let task = &TaskFolder {
        root: Path::new("/"),
        prefix: "",
        inner: "",
        read_file,
        collector,
        variables: Variables::new(pass_env),
    };
    let (compose, mut file) =
        (Compose { task, folder: ".", variables }, Section::new(collector, Places::default(), document));
    let mut all = file.section("services");
    let services = all.keys().into_iter().map(|name| (name.clone(), compose.service(&name, all.section(&name))));
    let read = (services.collect(), task.variables.used());
    file.ignore(&["version", "name"]);
    file.refuse_rest();
    found.finish().map(|_| read)
}

impl Compose<'_, '_> {
    /// Its `setup` gives only the variables that `entrypoint.sh` reads.
    fn main(&self, section: Section) -> SandboxSpec {
        let mut service = self.service(MAIN, section);
        let (entrypoint, command) = (service.entrypoint.take(), service.command.take());
        let idle =
            |command: &str| ["sleep infinity", "tail -f /dev/null"].contains(&command.trim_start_matches("sh -c "));
        let lines =
            [("EVALQ_ENTRYPOINT", entrypoint), ("own_command", command.filter(|words| !idle(&words.join(" "))))];
        let lines = lines
            .into_iter()
            .filter_map(|(variable, words)| Some(format!("{variable}={}\n", shell_word(&shell_words(&words?)))));
        SandboxSpec { setup: Some(lines.collect()), ..SandboxSpec::with_main_container(service) }
    }

    fn service(&self, name: &str, mut section: Section) -> Service {
        let mut deploy = section.section("deploy");
        let mut resources = deploy.section("resources");
        let mut limits = resources.section("limits");
        let ((build, build_options), image) =
            (self.build(name, &mut section).unzip(), self.text(&mut section, "image"));
        let check = section.section("healthcheck");
        let service = Service {
            image: image.filter(|_| build.is_none()).map(|image| literal(&image)),
            build,
            build_options: build_options.unwrap_or_default(),
            volumes: self.volumes(&mut section),
            entrypoint: self.words(&mut section, "entrypoint"),
            command: self.words(&mut section, "command"),
            env: self.environment(&mut section),
            workdir: self.text(&mut section, "working_dir"),
            user: self.text(&mut section, "user"),
            cpus: self.limit(&mut limits, "cpus").or(self.limit(&mut section, "cpus")),
            memory: self.limit(&mut limits, "memory").or(self.limit(&mut section, "mem_limit")),
            image_healthcheck: check.fields.is_empty(),
            healthcheck: self.healthcheck(check),
            depends_on: depends_on(&mut section),
        };
        for (key, harmless) in [("hostname", name), ("container_name", name), ("restart", "no")] {
            if section.fields.get(key).is_some_and(|value| value == harmless) {
                section.ignore(&[key]);
            }
        }
        section.refuse("privileged", "privileged containers");
        section.ignore(&IGNORED_KEYS);
        [limits, resources, deploy, section].into_iter().for_each(Section::refuse_rest);
        service
    }

    pub fn fill(&self, section: &Section, key: &str, text: &str) -> Option<String> {
        section.checked(key, self.task.variables.interpolate(text, &self.variables).and_then(plain))
    }

    pub fn text(&self, section: &mut Section, key: &str) -> Option<String> {
        let text = section.text(key)?;
        self.fill(section, key, &text)
    }

    fn limit<T: std::str::FromStr<Err: ToString>>(&self, section: &mut Section, key: &str) -> Option<T> {
        // These two are task.toml's own limits, which apply in any case.
        let text = section.text(key).filter(|text| text != "${CPUS}" && text != "${MEMORY}")?;
        let parsed = self.fill(section, key, &text)?.parse().map_err(|error: T::Err| error.to_string());
        section.checked(key, parsed)
    }

    /// A list, or text that is split as a shell would split it, with no shell to run it.
    fn words(&self, section: &mut Section, key: &str) -> Option<Vec<String>> {
        match section.take(key)? {
            Value::Array(words) => words.into_iter().map(|word| self.fill(section, key, &text_of(word))).collect(),
            line => {
                let words = shlex::split(&self.fill(section, key, &text_of(line))?);
                section.checked(key, words.ok_or("a quote is not closed".to_owned()))
            }
        }
    }

    fn build(&self, name: &str, section: &mut Section) -> Option<(Template, BuildOptions)> {
        let mut options = BuildOptions::default();
        let context = if section.fields.get("build")?.is_object() {
            let mut build = section.section("build");
            for (name, value) in pairs(&mut build, "args") {
                // With no value, the Dockerfile's default holds, unless the task has such a variable.
                let is_set = self.variables.contains_key(&name) || self.task.variables.is_passed(&name);
                let value = value.or_else(|| is_set.then(|| format!("${{{name}}}")));
                let value = value.and_then(|value| self.fill(&build, "args", &value));
                options.args.extend(value.map(|value| (name, value)));
            }
            options.target = self.text(&mut build, "target");
            options.dockerfile = self.text(&mut build, "dockerfile").filter(|file| asset_name(file) != "Dockerfile");
            options.dockerfile_inline = self.text(&mut build, "dockerfile_inline");
            let context = self.text(&mut build, "context");
            build.refuse_rest();
            context.unwrap_or_default()
        } else {
            self.text(section, "build")?
        };
        if context.starts_with('/') || context.contains(':') {
            section.unsupported("build", "a build context outside the task's folder");
            return None;
        }
        let context = format!("{}/{context}", self.folder);
        // It is read now, so that one that is missing shows at once, and one beside the context comes along.
        if let Some(file) = options.dockerfile.take() {
            let outside = format!("the Dockerfile of `{name}` is outside the task's folder");
            let text = self.task.text(&section.checked("build", within(&context, &file).ok_or(outside))?)?;
            match within("", &file) {
                Some(inner) => options.dockerfile = Some(inner),
                None => options.dockerfile_inline = Some(text),
            }
        }
        Some((self.task.asset(&context), options))
    }

    /// A name with no value takes the host's, if the user has passed it.
    fn environment(&self, section: &mut Section) -> IndexMap<String, Template> {
        let of_files = self.env_files(section).into_iter();
        let of_files = Vec::from_iter(
            of_files.filter_map(|(name, text)| Some((name, section.checked("env_file", env_value(&text))?))),
        );
        let filled = pairs(section, "environment").into_iter().filter_map(|(name, value)| {
            let filled =
                self.task.variables.interpolate(&value.unwrap_or_else(|| format!("${{{name}}}")), &self.variables);
            Some((name, section.checked("environment", filled.and_then(|text| env_value(&text)))?))
        });
        of_files.into_iter().chain(filled).collect()
    }

    fn healthcheck(&self, mut check: Section) -> Option<Healthcheck> {
        if check.fields.is_empty() || check.take("disable") == Some(true) {
            return None;
        }
        let run = match check.fields.get("test") {
            Some(Value::String(_)) => self.text(&mut check, "test"),
            _ => match self.words(&mut check, "test").unwrap_or_default().split_first() {
                Some((form, _)) if form == "NONE" => None,
                Some((form, words)) if form == "CMD-SHELL" => Some(words.join(" ")),
                Some((form, words)) if form == "CMD" => {
                    check.checked("test", shlex::try_join(words.iter().map(String::as_str)).map_err(|e| e.to_string()))
                }
                _ => check.checked("test", Err("give text, or a list that starts with CMD, CMD-SHELL or NONE".into())),
            },
        };
        let mut seconds = |key, usual| {
            let duration = self.text(&mut check, key).and_then(|text| check.checked(key, duration(&text)));
            duration.unwrap_or(usual)
        };
        let (each, start) = (seconds("interval", 30.0) + seconds("timeout", 30.0), seconds("start_period", 0.0));
        let retries = self.limit(&mut check, "retries").unwrap_or(3.0_f64).max(1.0);
        check.ignore(&["start_interval"]);
        check.refuse_rest();
        Some(Healthcheck { run: run?, timeout: Some(Healthcheck::longest_wait(start, retries, each)) })
    }
}

/// A map, or a list of `NAME=VALUE`.
fn pairs(section: &mut Section, key: &str) -> Vec<(String, Option<String>)> {
    if let Some(Value::Array(_)) = section.fields.get(key) {
        let lines = section.take::<Vec<String>>(key).unwrap_or_default().into_iter();
        let split = |line: &str| line.split_once('=').map(|(name, value)| (name.into(), Some(value.into())));
        return lines.map(|line| split(&line).unwrap_or((line, None))).collect();
    }
    let mut map = section.section(key);
    map.keys().into_iter().map(|name| (name.clone(), map.text(&name))).collect()
}

/// A log folder is an ordinary one in `main`, unless it is mounted somewhere else too.
fn share_logs(sandbox: &mut SandboxSpec, services: &Section) {
    for (name, place) in LOG_VOLUMES {
        let is_it = |volume: &Volume| volume.name.as_deref() == Some(name);
        sandbox.volumes.retain(|own, volume| own != place || !is_it(volume));
        let mut all =
            sandbox.services.values().flat_map(|service| service.volumes.values()).chain(sandbox.volumes.values());
        if all.any(is_it) {
            sandbox.volumes.insert(place.into(), Volume { name: Some(name.into()), ..Volume::default() });
        }
    }
    // The verifier is given a folder that nothing else can write to.
    if sandbox.volumes.keys().any(|place| Path::new(place).starts_with(LOG_VOLUMES[2].1)) {
        services.unsupported("", "sharing the verifier's logs through a volume");
    }
}

/// evalq has one network for all, which is the same where all the services share one of their own.
fn require_one_network(mut networks: Section, services: &mut Section) {
    for name in networks.keys() {
        let mut network = networks.section(&name);
        network.fields.retain(|key, value| key != "driver" || value != "bridge");
        network.ignore(&["name", "labels"]);
        network.refuse_rest();
    }
    let mut shared: Option<Vec<String>> = None;
    for name in services.keys().into_iter().chain((!services.fields.contains_key(MAIN)).then(|| MAIN.into())) {
        let service = services.fields.get_mut(&name).and_then(Value::as_object_mut);
        let joined: Vec<_> = match service.and_then(|service| service.shift_remove("networks")) {
            Some(Value::Array(names)) => names.into_iter().map(text_of).collect(),
            Some(Value::Object(map)) if map.values().all(|it| it.as_object().is_none_or(serde_json::Map::is_empty)) => {
                map.into_iter().map(|(name, _)| name).collect()
            }
            None | Some(Value::Null) => vec!["default".into()],
            Some(_) => return services.unsupported(&name, "aliases or addresses in `networks`"),
        };
        shared.get_or_insert_with(|| joined.clone()).retain(|network| joined.contains(network));
    }
    if shared.is_some_and(|shared| shared.is_empty()) {
        services.unsupported("", "`networks` that keep services apart");
    }
}

fn depends_on(section: &mut Section) -> Vec<String> {
    let names: Vec<String> = if section.fields.get("depends_on").is_some_and(Value::is_object) {
        let mut services = section.section("depends_on");
        let names = services.keys();
        for name in &names {
            let mut wait = services.section(name);
            if wait.text("condition").is_some_and(|state| state != "service_started" && state != "service_healthy") {
                wait.unsupported("condition", "waiting for a service to exit");
            }
            wait.ignore(&["required", "restart"]);
            wait.refuse_rest();
        }
        names
    } else {
        section.take("depends_on").unwrap_or_default()
    };
    if names.iter().any(|name| name == MAIN) {
        section.unsupported("depends_on", "a service that starts after `main`");
    }
    names
}

/// Such as `1m30s`.
fn duration(text: &str) -> Result<f64, String> {
    let parsed = text.parse::<jiff::SignedDuration>().map(|duration| duration.as_secs_f64());
    parsed.map_err(|_| format!("`{}` is not a duration, such as `10s` or `1m30s`", excerpt(text)))
}
