//! A task's or a step's `[verifier]` and `artifacts`, as a command scorer.

use evalq_core::plan::{CommandScorer, Hook, Network, Place, SandboxSpec, Template, ValueFrom, Verifier};
use indexmap::IndexMap;
use serde_json::Value;

use super::environment::{COMPOSE_FILE, network_mode};
use super::section::Section;
use super::steps::{as_root, empty_folders_hook};
use super::task::{Config, TaskFolder};
use crate::text::{shell_word, shell_words};

const VERIFIER_SECONDS: f64 = 600.0;
const COLLECT_SECONDS: f64 = 60.0;
/// Harbor makes the script executable as root. This user may not be able to.
const RUN: &str = "s=/tests/test.sh; \
    if [ -x $s ] || chmod +x $s 2>/dev/null; then $s; else bash $s; fi >/logs/verifier/test-stdout.txt 2>&1";
/// The files of the artifact `$p` are root's, and so no longer setuid. Any user may write in the folder that holds them.
const AS_UPLOADED: &str = r#"[ -e "$p" ] && [ ! -L "$p" ] || continue
if [ -d "$p" ]; then d=$p depth=1; else d=$(dirname "$p") depth=0; fi
find "$p" -mindepth $depth \( ! -user 0 -o -type f -perm /6000 \) -exec chown -h 0:0 {} +
[ "$d" -ef / ] || chmod a+rwx "$d""#;
/// Marks the artifacts `$@` as changed. A snapshot has real paths, so one that lies behind a link is also copied aside.
const MARK: &str = r#"mark() { touch -c -h -a -- "$@"; for f; do [ -L "$f" ] || [ ! -d "$f" ] || mark "$f"/* "$f"/.[!.]* "$f"/..?*; done; }
rm -rf /.evalq-linked
for p; do
  if [ -d "$p" ]; then d=$p s=$p/.; else d=$(dirname "$p") s=$p; fi
  if command -v find >/dev/null; then find -H "$p" -exec touch -c -h -a {} +; else mark "$s"; fi
  [ "$(cd "$d" && pwd -P)" = "$(cd "$d" && pwd)" ] || { mkdir -p "/.evalq-linked/$d" && cp -RPp "$s" "/.evalq-linked/$d"; }
done"#;
const LINKED: &str = "/.evalq-linked";
/// Puts those copies in place, unless the verifier's image has a link there too. A link that goes up would then lead
/// elsewhere than where it was checked.
const FROM_LINKED: &str = r#"s=/.evalq-linked/$p
if [ -d "$s" ]; then d=$p s=$s/.; else d=$(dirname "$p"); fi
if [ -e "$s" ] && mkdir -p "$d" && [ "$(cd "$d" && pwd -P)" = "$(cd "$d" && pwd)" ]; then
  find "$s" -type l \( -lname '*..*' -o -lname '/.evalq-linked*' \) -delete && cp -RPp "$s" "$d"
fi"#;

pub(super) struct VerifierSettings<'a> {
    timeout: f64,
    user: Option<String>,
    env: IndexMap<String, Template>,
    pub network: Option<Network>,
    is_separate: Option<bool>,
    environment: Option<Section<'a>>,
    collect: Vec<Hook>,
    artifacts: Vec<Section<'a>>,
}

impl<'a> TaskFolder<'a> {
    /// `holder` is the top of task.toml, or a step.
    pub fn verifier_settings(&self, holder: &mut Section<'a>) -> VerifierSettings<'a> {
        if let Some(Value::Array(artifacts)) = holder.fields.get_mut("artifacts") {
            artifacts.iter_mut().filter(|it| it.is_string()).for_each(|it| *it = serde_json::json!({"source": it}));
        }
        let mut verifier = holder.section("verifier");
        let environment = verifier.fields.contains_key("environment").then(|| verifier.section("environment"));
        let is_separate = match (verifier.text("environment_mode").as_deref(), &environment) {
            (None, None) => None,
            (Some("shared"), None) => Some(false),
            (None | Some("separate"), _) => Some(true),
            _ => {
                verifier
                    .diagnostic("environment_mode", "this is `separate`, or `shared` with no [verifier.environment]");
                None
            }
        };
        let settings = VerifierSettings {
            timeout: verifier.seconds("timeout_sec").unwrap_or(VERIFIER_SECONDS),
            user: verifier.text("user"),
            env: self.env(&mut verifier),
            network: network_mode(&mut verifier),
            collect: verifier.sections("collect").into_iter().filter_map(collect_hook).collect(),
            artifacts: holder.sections("artifacts"),
            is_separate,
            environment,
        };
        verifier.note_rest();
        settings
    }

    /// With what must run in the agent's sandbox first. `step` is a step's folder and its own settings.
    pub fn verifier(
        &self,
        config: &Config<'a>,
        step: Option<(&str, VerifierSettings<'a>)>,
    ) -> (CommandScorer, Vec<Hook>) {
        // The task's first.
        let mut levels = vec![("tests".to_owned(), &config.verifier)];
        levels.extend(step.as_ref().map(|(folder, own)| (format!("{folder}tests"), own)));
        let (all, own) = (|| levels.iter().map(|(_, settings)| *settings), step.as_ref().map(|(_, own)| own));
        let mut collect: Vec<_> = all().flat_map(|it| it.collect.clone()).collect();
        let mut harbor = Verifier::default();
        let mut scorer = CommandScorer {
            run: Some(RUN.into()),
            env: all().flat_map(|it| it.env.clone()).collect(),
            // Harbor gives a step the default, and not the task's.
            timeout: Some(own.unwrap_or(&config.verifier).timeout),
            user: all().rev().find_map(|it| it.user.clone()),
            place: Place::Live,
            value: ValueFrom::Reward,
            ..CommandScorer::default()
        };
        let mut has_tests = false;
        if all().rev().find_map(|it| it.is_separate).unwrap_or_default() {
            let (mut sandbox, bundled) = self.verifier_sandbox(&levels, config.environment.clone());
            sandbox.scoring_network = all().rev().find_map(|it| it.network.clone());
            let (mut carry, mut prepare) = artifacts(all().flat_map(|it| it.artifacts.clone()));
            // Only what has changed is carried, and another image lacks the rest.
            if bundled {
                let paths = shell_words(&carry);
                collect.push(as_root("marking the artifacts", format!("set -- {paths}\n{MARK}")));
                prepare = format!("for p in {paths}; do {FROM_LINKED}; done; rm -rf {LINKED}\n{prepare}");
                carry.push(LINKED.into());
            }
            (scorer.place, scorer.sandbox, scorer.carry) = (Place::Clean, Some(sandbox), carry);
            (harbor.prepare, has_tests) = (Some(prepare), bundled);
        } else {
            harbor.network = own.and_then(|own| own.network.clone());
            harbor.prepare = own.map(|_| "rm -rf /logs/verifier".into());
            // Tests that are sent file by file replace nothing.
            collect.extend(own.map(|_| empty_folders_hook("/tests")));
        }
        if !has_tests {
            let folders = Vec::from_iter(levels.iter().map(|(folder, _)| folder.clone()));
            // Harbor empties the folder for a step's shared verifier only.
            let destination = if own.is_some() && scorer.place == Place::Live { "/tests" } else { "/tests/" };
            let scripts = self.scripts(&folders, destination, "test.sh");
            (harbor.changes_user, scorer.files) = (self.changes_user(&scripts.sources), scripts.files);
        }
        // Only an agent's sandbox has processes to keep out.
        harbor.changes_user &= scorer.place == Place::Live;
        if harbor.changes_user {
            self.collector.note("some verifiers start programs as another user, so as in Harbor their reward folder is open to what the agent left running");
        }
        (CommandScorer { harbor: Some(harbor), ..scorer }, collect)
    }

    /// A separate verifier's sandbox, and whether its image holds the tests.
    fn verifier_sandbox(&self, levels: &[(String, &VerifierSettings<'a>)], agents: Section<'a>) -> (SandboxSpec, bool) {
        let image = |section: Option<&Section>| section?.fields.get("docker_image").cloned();
        let own = levels.iter().rev().find_map(|(folder, settings)| {
            let image = image(settings.environment.as_ref());
            let builds = ["Dockerfile", COMPOSE_FILE].iter().any(|name| self.path(folder).join(name).is_file());
            (builds || image.is_some()).then_some((folder.as_str(), image))
        });
        let is_bundled = own.is_some();
        let (folder, image) = own.unwrap_or(("environment", image(Some(&agents))));
        let mut settings = levels.iter().rev().find_map(|(_, it)| it.environment.clone()).unwrap_or(agents);
        // Harbor runs no health check here.
        settings.ignore(&["docker_image", "healthcheck"]);
        settings.fields.extend(image.map(|image| ("docker_image".to_owned(), image)));
        (self.sandbox(settings, folder), is_bundled)
    }
}

fn collect_hook(mut hook: Section) -> Option<Hook> {
    let run = hook.text("command").ok_or("this needs a `command`".to_owned());
    let read = Hook {
        name: "collecting".into(),
        run: hook.checked("", run)?,
        user: hook.text("user"),
        service: hook.text("service").filter(|service| service != "main"),
        timeout: Some(hook.seconds("timeout_sec").unwrap_or(COLLECT_SECONDS)),
    };
    hook.note_rest();
    Some(read)
}

/// What crosses to a separate verifier, and a command that leaves it as Harbor's upload would.
fn artifacts<'a>(listed: impl Iterator<Item = Section<'a>>) -> (Vec<String>, String) {
    let (mut carried, mut removals) = (vec!["/logs/artifacts".to_owned()], Vec::new());
    for mut artifact in listed {
        if artifact.text("service").is_some_and(|service| service != "main") {
            artifact.unsupported("service", "artifacts from another service for a separate verifier");
        }
        let source = artifact.text("source").ok_or("an artifact needs a `source`".to_owned());
        let Some(source) = artifact.checked("", source) else { continue };
        // As tar's --exclude does, a pattern matches from the start of any part of a path.
        for pattern in artifact.take::<Vec<String>>("exclude").unwrap_or_default() {
            let [folder, whole, end] =
                [source.clone(), pattern.clone(), format!("*/{pattern}")].map(|it| shell_word(&it));
            removals.push(format!(
                "(cd {folder} && find . -mindepth 1 \\( -path {whole} -o -path {end} \\) -prune -exec rm -rf -- {{}} +)"
            ));
        }
        carried.push(source);
        // It is a place on Harbor's host.
        artifact.ignore(&["destination"]);
        artifact.note_rest();
    }
    removals.push(format!("for p in {}; do {AS_UPLOADED}; done", shell_words(&carried)));
    (carried, removals.join("\n"))
}
