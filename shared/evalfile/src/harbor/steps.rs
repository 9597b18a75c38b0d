//! A task's `[[steps]]`, or the one step of a task that has none.

use evalq_core::diagnostics::excerpt;
use evalq_core::plan::{CommandScorer, FileSource, Hook, Place, REWARD, Solution, Step};
use indexmap::IndexMap;
use serde_json::Value;

use super::agent::AgentSettings;
use super::environment::LOG_FOLDERS;
use super::healthcheck::HealthSettings;
use super::section::Section;
use super::task::{Config, TaskFolder};

const MAX_STEPS: usize = 1000;

impl<'a> TaskFolder<'a> {
    /// With its verifier, which is the task's scorer, so that it can be run again.
    pub fn only_step(&self, config: &Config<'a>) -> (Step, CommandScorer) {
        let (verifier, collect) = self.verifier(config, None);
        let step = Step {
            instruction: self.instruction(""),
            user: config.agent.user.clone(),
            setup: vec![open_logs_hook()],
            solution: self.solution(config, Some("")),
            collect,
            ..Step::default()
        };
        (step, verifier)
    }

    pub fn steps(&self, listed: Vec<Section<'a>>, config: &Config<'a>) -> Vec<Step> {
        let mut steps = Vec::<Step>::new();
        for mut section in listed {
            let name = section.text("name").unwrap_or_default();
            let is_taken = |step: &Step| step.name.as_ref().is_some_and(|it| it.to_lowercase() == name.to_lowercase());
            if steps.len() >= MAX_STEPS {
                section.diagnostic("", format!("a task may have at most {MAX_STEPS} steps"));
                break;
            } else if matches!(name.trim(), "" | "." | "..") || name.contains(|c: char| c == '/' || c.is_control()) {
                section.diagnostic("name", "a step needs the name of its folder in `steps`");
            } else if steps.iter().any(is_taken) {
                section.diagnostic("name", format!("an earlier step is also named `{}`", excerpt(&name)));
            } else {
                let mut step = self.step(name, section, config);
                step.setup.insert(0, steps.last().map_or_else(open_logs_hook, clear_last_step_hook));
                steps.push(step);
            }
        }
        if !steps.is_empty()
            && steps.iter().all(|step| step.solution.as_ref().is_some_and(|solution| solution.files.is_empty()))
        {
            self.diagnostic("steps", "no step has a solution/solve.sh");
        }
        steps
    }

    fn step(&self, name: String, mut section: Section<'a>, config: &Config<'a>) -> Step {
        let folder = format!("steps/{name}/");
        let agent = AgentSettings::read(section.section("agent"));
        let (verifier, collect) = self.verifier(config, Some((&folder, self.verifier_settings(&mut section))));
        let user = agent.user.or(config.agent.user.clone());

        let workdir = format!("{folder}workdir");
        let files =
            self.path(&workdir).is_dir().then(|| (".".to_owned(), FileSource::Path { path: self.asset(&workdir) }));
        let run = r#"bash "$PWD/setup.sh""#.into();
        let setup = Hook { name: "setup.sh".into(), run, user: user.clone(), ..Hook::default() };
        let setup = self.path(&workdir).join("setup.sh").exists().then_some(setup);
        let health = HealthSettings::read(section.section("healthcheck")).map(|check| check.in_step(user.clone()));
        let min_reward = match section.fields.get("min_reward") {
            Some(Value::Object(_)) => section.take("min_reward"),
            _ => section.take("min_reward").map(|least| IndexMap::from([(REWARD.to_owned(), least)])),
        };
        section.note_rest();
        let solved_in =
            [&folder, ""].into_iter().find(|folder| self.path(&format!("{folder}solution/solve.sh")).exists());
        Step {
            instruction: self.instruction(&folder),
            time: agent.time,
            network: agent.network,
            files: files.into_iter().collect(),
            setup: setup.into_iter().chain(health).collect(),
            solution: self.solution(config, solved_in),
            collect,
            verifier: Some(verifier),
            min_reward: min_reward.unwrap_or_default(),
            name: Some(name),
            user,
        }
    }

    /// Harbor takes a step that has none with no work done.
    fn solution(&self, config: &Config, folder: Option<&str>) -> Option<Solution> {
        let mut env = IndexMap::from([("DEBIAN_FRONTEND".to_owned(), "noninteractive".to_owned())]);
        env.extend(config.solution.clone()?);
        let files = folder.map(|folder| self.scripts(&[format!("{folder}solution")], "/solution/", "solve.sh").files);
        Some(Solution { files: files.unwrap_or_default(), env })
    }
}

/// The image may have these folders, and for another user than its own.
fn open_logs_hook() -> Hook {
    as_root("opening the log folders", format!("chmod 777 {}", LOG_FOLDERS.join(" ")))
}

/// Takes away the agent's logs, and the last step's tests and their logs if they were beside it.
fn clear_last_step_hook(last: &Step) -> Hook {
    let was_shared = last.verifier.as_ref().is_some_and(|verifier| verifier.place == Place::Live);
    empty_folders_hook(if was_shared { "/logs/agent /logs/verifier /tests" } else { "/logs/agent" })
}

/// Some images have no `find`.
pub(super) fn empty_folders_hook(folders: &str) -> Hook {
    let run = format!(
        "for d in {folders}; do [ -d $d ] && [ ! -L $d ] || rm -f $d; mkdir -p $d && \
         rm -rf $d/* $d/.[!.]* $d/..?* || exit; [ $d = /tests ] || chmod 777 $d; done"
    );
    as_root("clearing the last step's files", run)
}

pub(super) fn as_root(name: &str, run: String) -> Hook {
    Hook { name: name.into(), run, user: Some("0".into()), ..Hook::default() }
}
