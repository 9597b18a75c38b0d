//! A task's `[environment]`, with the Dockerfile or Compose file beside it, as a sandbox.

use evalq_core::plan::{FileSource, Network, SandboxSpec, Size};

use super::healthcheck::{HealthSettings, both};
use super::literal;
use super::section::Section;
use super::task::TaskFolder;
use crate::limits::MAX_ROW_BYTES;

pub(super) const COMPOSE_FILE: &str = "docker-compose.yaml";
const BUILD_SECONDS: f64 = 600.0;
/// Harbor makes these, and tasks write to them without making them.
pub(super) const LOG_FOLDERS: [&str; 3] = ["/logs/agent", "/logs/artifacts", "/logs/verifier"];
const INIT_SYSTEMS: [&str; 5] =
    ["/init", "/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd"];
const RUN_ENTRYPOINT: &str = include_str!("entrypoint.sh");

impl<'a> TaskFolder<'a> {
    /// `folder` holds the Dockerfile, the Compose file, or else files for the working directory.
    pub fn sandbox(&self, mut settings: Section<'a>, folder: &str) -> SandboxSpec {
        refuse_hardware(&mut settings);
        let own_env = self.env(&mut settings.clone());
        let env = settings.texts("env", |value| self.variables.whole(value));
        let has = |name: &str| self.path(&format!("{folder}/{name}")).is_file();
        let usual = || SandboxSpec { image_healthcheck: true, ..SandboxSpec::default() };
        let mut sandbox = if has(COMPOSE_FILE) { self.compose(folder, &env) } else { usual() };
        match settings.text("docker_image") {
            Some(image) => (sandbox.image, sandbox.build) = (sandbox.image.or(Some(literal(&image))), None),
            None if sandbox.build.is_some() => {}
            None if has("Dockerfile") => (sandbox.image, sandbox.build) = (None, Some(self.asset(folder))),
            None if sandbox.image.is_some() => {}
            None => self.diagnostic(folder, "the task needs a Dockerfile here, or `docker_image` in task.toml"),
        }
        if sandbox.build.is_some() {
            self.refuse_init_system(&format!("{folder}/Dockerfile"));
        }
        if !has("Dockerfile") && !has(COMPOSE_FILE) && folder == "environment" && self.path(folder).is_dir() {
            sandbox.files.insert(".".into(), FileSource::Path { path: self.asset(folder) });
        }
        // A file is put in place whoever the user is, which `mkdir` could not do.
        let placeholders = LOG_FOLDERS.map(|folder| format!("{folder}/.evalq-keep"));
        let (removed, opened) = (placeholders.join(" "), LOG_FOLDERS.join(" "));
        sandbox.files.extend(placeholders.map(|file| (file, FileSource::Text(String::new()))));
        let start = sandbox.setup.take().unwrap_or_default();
        sandbox.setup =
            Some(format!("{{ rm -f {removed}; chmod 777 {opened}; }} 2>/dev/null\n{start}{RUN_ENTRYPOINT}"));

        let build_timeout = settings.seconds("build_timeout_sec").unwrap_or(BUILD_SECONDS);
        sandbox.build_timeout = sandbox.has_build().then_some(build_timeout);
        sandbox.env.extend(own_env);
        sandbox.workdir = settings.text("workdir").or(sandbox.workdir).or(Some(".".into()));
        sandbox.cpus = sandbox.cpus.or(settings.number("cpus"));
        sandbox.memory = sandbox.memory.or(size(&mut settings, "memory"));
        // Harbor does not enforce these on Docker.
        settings.ignore(&["storage", "storage_mb"]);
        sandbox.docker_defaults = true;
        let offline = settings.take("allow_internet") == Some(false);
        sandbox.network = network_mode(&mut settings).unwrap_or(if offline { Network::None } else { Network::Public });
        if let Some(own) = HealthSettings::read(settings.section("healthcheck")).map(HealthSettings::at_start) {
            let first = sandbox.healthcheck.replace(own);
            sandbox.healthcheck = sandbox.healthcheck.map(|own| both(first, own));
        }
        // These are the agent's.
        settings.ignore(&["mcp_servers", "skills_dir"]);
        settings.note_rest();
        sandbox
    }

    /// Such a program refuses to run as any process but the first, which is evalq's own.
    fn refuse_init_system(&self, dockerfile: &str) {
        let text = (self.read_file)(&format!("{}{dockerfile}", self.inner), MAX_ROW_BYTES as u64).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let last = text.lines().rev().map(str::trim).take_while(|line| !line.starts_with("FROM "));
        let words =
            last.filter_map(|line| line.strip_prefix("ENTRYPOINT")).take(1).flat_map(|it| it.split(['[', '"', ' ']));
        if words.filter(|word| !word.is_empty()).take(1).any(|program| INIT_SYSTEMS.contains(&program)) {
            self.diagnostic(
                dockerfile,
                "evalq does not support an ENTRYPOINT that must be process 1, as s6 and systemd must",
            );
        }
    }
}

fn refuse_hardware(settings: &mut Section) {
    settings.refuse("gpus", "GPUs");
    settings.ignore(&["gpu_types"]);
    settings.refuse("tpu", "TPUs");
    if let Some(system) = settings.text("os").filter(|system| !system.eq_ignore_ascii_case("linux")) {
        settings.unsupported("os", format!("{system} containers"));
    }
}

pub(super) fn network_mode(section: &mut Section) -> Option<Network> {
    let hosts: Vec<String> = section.take("allowed_hosts").unwrap_or_default();
    let mode = section.text("network_mode");
    if !hosts.is_empty() && mode.as_deref() != Some("allowlist") {
        section.diagnostic("allowed_hosts", "this goes only with `network_mode = \"allowlist\"`");
    }
    let network = match mode?.as_str() {
        "public" => Ok(Network::Public),
        "no-network" => Ok(Network::None),
        "allowlist" => {
            Ok(Network::Allow(hosts.iter().filter_map(|host| section.checked("allowed_hosts", host.parse())).collect()))
        }
        _ => Err("this is `public`, `no-network` or `allowlist`".into()),
    };
    section.checked("network_mode", network)
}

/// `NAME_mb`, or the older `NAME = "2G"`.
fn size(settings: &mut Section, name: &str) -> Option<Size> {
    let megabytes = settings.number(&format!("{name}_mb")).map(|megabytes| Size(u64::from(megabytes as u32) << 20));
    let written = settings.size(name);
    if megabytes.zip(written).is_some_and(|(megabytes, written)| megabytes.0 >> 20 != written.0 >> 20) {
        settings.diagnostic(name, format!("this disagrees with `{name}_mb`"));
    }
    megabytes.or(written)
}
