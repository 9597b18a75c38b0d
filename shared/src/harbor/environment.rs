//! A task's `[environment]`, with the Dockerfile or Compose file beside it, as a sandbox.

use super::section::Section;
use super::task::TaskFolder;
use super::{literal, names_in};
use crate::spec::{FileSource, Healthcheck, Network, SandboxSpec, Size, Template};

pub(super) const COMPOSE_FILE: &str = "docker-compose.yaml";
const BUILD_SECONDS: f64 = 600.0;
/// Harbor mounts these, and tasks write to them without making them.
const LOG_FOLDERS: [&str; 3] = ["/logs/agent", "/logs/artifacts", "/logs/verifier"];

impl<'a> TaskFolder<'a> {
    /// `folder` holds the Dockerfile, the Compose file, or else files for the working directory.
    pub fn sandbox(&self, mut settings: Section<'a>, folder: &str) -> SandboxSpec {
        refuse_hardware_and_tools(&mut settings);
        let env = settings.texts("env", |value| self.variables.whole(value));
        let has = |name: &str| self.path(&format!("{folder}/{name}")).is_file();
        let mut sandbox = if has(COMPOSE_FILE) { self.compose(folder, &env) } else { SandboxSpec::default() };
        match settings.text("docker_image") {
            Some(image) => {
                // The image was most likely built from this Dockerfile.
                if has("Dockerfile") {
                    self.refuse_entrypoint(folder);
                }
                (sandbox.image, sandbox.build) = (sandbox.image.or(Some(literal(&image))), None);
            }
            None if sandbox.build.is_some() => {}
            None if has("Dockerfile") => (sandbox.image, sandbox.build) = (None, Some(self.main_build(folder))),
            None if sandbox.image.is_some() => {}
            None => self.fault(folder, "the task needs a Dockerfile here, or `docker_image` in task.toml"),
        }
        if !has("Dockerfile") && !has(COMPOSE_FILE) && folder == "environment" {
            for name in names_in(&self.path(folder)).unwrap_or_default() {
                let path = self.asset(&format!("{folder}/{name}"));
                sandbox.files.insert(name, FileSource::Path { path });
            }
        }
        // A file is put in place whoever the user is, which `mkdir` could not do.
        sandbox.files.extend(LOG_FOLDERS.map(|logs| (format!("{logs}/.keep"), FileSource::Text(String::new()))));
        sandbox.setup = Some(format!("rm -f /logs/*/.keep && chmod 777 {}", LOG_FOLDERS.join(" ")));

        let build_timeout = settings.take("build_timeout_sec").unwrap_or(BUILD_SECONDS);
        let builds = sandbox.build.is_some() || sandbox.services.values().any(|service| service.build.is_some());
        sandbox.build_timeout = builds.then_some(build_timeout);
        sandbox.env.extend(env.iter().map(|(name, value)| (name.clone(), literal(value))));
        sandbox.workdir = settings.text("workdir").or(sandbox.workdir);
        sandbox.cpus = sandbox.cpus.or(settings.take("cpus"));
        sandbox.memory = sandbox.memory.or(size(&mut settings, "memory"));
        sandbox.disk = size(&mut settings, "storage");
        let offline = settings.take("allow_internet") == Some(false);
        sandbox.network = network_mode(&mut settings).unwrap_or(if offline { Network::None } else { Network::Public });
        if let Some(own) = healthcheck(settings.section("healthcheck")) {
            let first = sandbox.healthcheck.replace(own);
            sandbox.healthcheck = sandbox.healthcheck.map(|own| both(first, own));
        }
        settings.note_rest();
        sandbox
    }

    /// A separate verifier's sandbox, and whether its image holds the tests.
    pub fn verifier_sandbox(&self, own: Option<Section<'a>>, mut agents: Section<'a>) -> (SandboxSpec, bool) {
        let own_image = own.as_ref().is_some_and(|own| own.fields.contains_key("docker_image"));
        let bundled =
            own_image || ["Dockerfile", COMPOSE_FILE].iter().any(|name| self.path("tests").join(name).is_file());
        let agents_image = agents.fields.shift_remove("docker_image").filter(|_| !bundled);
        let mut settings = own.unwrap_or(agents);
        settings.fields.extend(agents_image.map(|image| ("docker_image".to_owned(), image)));
        (self.sandbox(settings, if bundled { "tests" } else { "environment" }), bundled)
    }

    pub fn main_build(&self, folder: &str) -> Template {
        self.refuse_entrypoint(folder);
        self.asset(folder)
    }

    /// Harbor runs the image's entrypoint, which may start what the task is about. A sandbox runs none.
    fn refuse_entrypoint(&self, folder: &str) {
        let file = format!("{folder}/Dockerfile");
        let dockerfile = self.text(&file).unwrap_or_default();
        let instructions = dockerfile.lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
        let entrypoint =
            instructions.rev().find(|(word, _)| word.eq_ignore_ascii_case("ENTRYPOINT") || *word == "FROM");
        if entrypoint.is_some_and(|(word, value)| word != "FROM" && value.trim() != "[]") {
            self.fault(&file, "evalq does not support an ENTRYPOINT in the image that the agent or verifier works in");
        }
    }
}

fn refuse_hardware_and_tools(settings: &mut Section) {
    settings.refuse("gpus", "GPUs");
    settings.pass_over(&["gpu_types"]);
    settings.refuse("tpu", "TPUs");
    settings.refuse("mcp_servers", "MCP servers");
    settings.refuse("skills_dir", "skills");
    if let Some(system) = settings.text("os").filter(|system| !system.eq_ignore_ascii_case("linux")) {
        settings.unsupported("os", format!("{system} containers"));
    }
}

pub(super) fn network_mode(section: &mut Section) -> Option<Network> {
    section.refuse("allowed_hosts", "network allowlists");
    match section.text("network_mode")?.as_str() {
        "public" => return Some(Network::Public),
        "no-network" => return Some(Network::None),
        "allowlist" => section.unsupported("network_mode", "network allowlists"),
        _ => section.fault("network_mode", "this is `public`, `no-network` or `allowlist`"),
    }
    None
}

/// `NAME_mb`, or the older `NAME = "2G"`.
fn size(settings: &mut Section, name: &str) -> Option<Size> {
    let megabytes = settings.take::<u32>(&format!("{name}_mb")).map(|megabytes| Size(u64::from(megabytes) << 20));
    let written = settings.size(name);
    if megabytes.zip(written).is_some_and(|(megabytes, written)| megabytes.0 >> 20 != written.0 >> 20) {
        settings.fault(name, format!("this disagrees with `{name}_mb`"));
    }
    megabytes.or(written)
}

fn healthcheck(mut check: Section) -> Option<Healthcheck> {
    if check.fields.is_empty() {
        return None;
    }
    let mut number = |key, usual| check.take(key).unwrap_or(usual);
    let each = number("interval_sec", 5.0) + number("timeout_sec", 30.0);
    let patience = number("start_period_sec", 0.0) + number("retries", 3.0_f64).max(1.0) * each;
    let run = check.text("command").ok_or("a healthcheck needs a `command`".to_owned());
    let run = check.checked("", run);
    check.pass_over(&["start_interval_sec"]);
    check.note_rest();
    Some(Healthcheck { run: run?, timeout: Some(patience) })
}

/// Compose's check of the main service, then the task's own.
fn both(first: Option<Healthcheck>, second: Healthcheck) -> Healthcheck {
    let Some(first) = first else { return second };
    let timeout = first.timeout.zip(second.timeout).map(|(first, second)| first + second);
    Healthcheck { run: format!("({}\n) && ({}\n)", first.run, second.run), timeout }
}
