//! One task folder: its task.toml as a whole, and the reading of its files.

use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};

use evalq_core::diagnostics::Diagnostic;
use evalq_core::plan::{Network, REWARD, ScorerSpec, Template};
use indexmap::IndexMap;
use serde_json::Value;

use super::agent::AgentSettings;
use super::literal;
use super::section::{Collector, Section};
use super::settings::{Settings, Solver};
use super::variables::{Variables, env_value};
use super::verifier::VerifierSettings;
use crate::dataset::ReadFile;
use crate::limits::MAX_ROW_BYTES;
use crate::spec::{self, Format, Override, Places};
use crate::text::decoded;

pub(super) struct TaskFolder<'a> {
    pub root: &'a Path,
    /// What the eval's paths into `root` start with.
    pub prefix: &'a str,
    /// Relative to `root`: empty, or ending in a slash.
    pub inner: &'a str,
    pub read_file: ReadFile<'a>,
    pub collector: &'a Collector,
    pub variables: Variables<'a>,
}

#[derive(Clone)]
pub(super) struct Task {
    /// Text, or chat messages.
    pub input: Value,
    pub metadata: Value,
    pub settings: Override,
}

/// The parts of task.toml that hold for all of a task's steps.
pub(super) struct Config<'a> {
    pub environment: Section<'a>,
    pub agent: AgentSettings,
    pub verifier: VerifierSettings<'a>,
    /// The solution's variables, if it is to run.
    pub solution: Option<IndexMap<String, Template>>,
}

impl<'a> TaskFolder<'a> {
    /// Errors go to `collector`, so what this gives counts only if there are none.
    pub fn convert(&self, settings: &Settings) -> Option<Task> {
        let mut file = self.document("task.toml", Format::Toml)?;
        file.section("task").text("name");
        let metadata = Value::Object(file.section("metadata").fields);
        let mut solution = file.section("solution");
        let config = Config {
            environment: file.section("environment"),
            agent: AgentSettings::read(file.section("agent")),
            verifier: self.verifier_settings(&mut file),
            solution: matches!(settings.solver, Solver::Oracle).then(|| self.env(&mut solution)),
        };
        solution.ignore(&["env"]);
        solution.note_rest();
        let strategy = file.take("multi_step_reward_strategy").unwrap_or_default();
        let listed = file.sections("steps");
        file.ignore(&["schema_version", "version", "source"]);
        file.note_rest();

        let mut sandbox = self.sandbox(config.environment.clone(), "environment");
        let (mut steps, scorer) = if listed.is_empty() {
            let (step, verifier) = self.only_step(&config);
            (vec![step], ScorerSpec::Command(Box::new(verifier)))
        } else {
            (self.steps(listed, &config), ScorerSpec::Steps { strategy })
        };
        let baseline = sandbox.network.clone();
        sandbox.network = config.agent.network.clone().unwrap_or(baseline.clone());
        let scoring = config.verifier.network.clone().unwrap_or(baseline.clone());
        let differing = |network: Network| (network != sandbox.network).then_some(network);
        (sandbox.setup_network, sandbox.scoring_network) = (differing(baseline), differing(scoring));
        let of_verifiers = steps.iter().filter_map(|step| step.verifier.as_ref()?.harbor.as_ref()?.network.as_ref());
        let mut of_steps = steps.iter().filter_map(|step| step.network.as_ref()).chain(of_verifiers);
        if !sandbox.has_network() && of_steps.any(|network| *network != Network::None) {
            // It reaches nothing either, but it can be opened later.
            sandbox.setup_network = Some(Network::Allow(Vec::new()));
        }
        settings.apply(&mut sandbox, &mut steps);

        let (input, agent) = self.input_and_agent(&settings.solver, config.environment, &mut steps)?;
        sandbox
            .pass_env
            .extend(Vec::from_iter(self.variables.used().into_iter().filter(|it| !sandbox.pass_env.contains(it))));
        let settings = Override {
            sandbox: Some(sandbox),
            limits: Some(settings.limits(config.agent.time)),
            agent,
            scorers: Some([(REWARD.to_owned(), scorer)].into()),
            steps,
        };
        Some(Task { input, metadata, settings })
    }

    /// Without the canary comments at its top, which a model is not meant to see.
    pub fn instruction(&self, folder: &str) -> Option<String> {
        let file = format!("{folder}instruction.md");
        let text = self.text(&file)?.replace("\r\n", "\n");
        let is_canary = |line: &&str| {
            let line = line.trim().to_lowercase();
            line.contains("canary") && (line.starts_with('#') || (line.starts_with("<!--") && line.ends_with("-->")))
        };
        let lines = text.split_inclusive('\n').skip_while(is_canary).skip_while(|line| line.trim().is_empty());
        let instruction: String = lines.collect();
        if instruction.is_empty() {
            self.diagnostic(&file, "the instruction is empty");
        }
        Some(instruction)
    }

    pub fn env(&self, section: &mut Section) -> IndexMap<String, Template> {
        section.texts("env", |value| env_value(&self.variables.whole(value)?))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(self.inner).join(name)
    }

    /// As the eval names it.
    pub fn asset(&self, name: &str) -> Template {
        literal(&format!("{}{}{name}", self.prefix, self.inner))
    }

    pub fn diagnostic(&self, name: &str, message: impl Display) {
        self.collector.diagnostic(Diagnostic::in_file(self.path(name).display(), message));
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let mut text = String::new();
        let bytes = (self.read_file)(&format!("{}{name}", self.inner), MAX_ROW_BYTES as u64);
        let read = bytes.and_then(|bytes| decoded(&*bytes).read_to_string(&mut text).map_err(|e| e.to_string()));
        read.map_err(|cause| self.diagnostic(name, cause)).ok().map(|_| text)
    }

    pub fn document(&self, name: &str, format: Format) -> Option<Section<'a>> {
        let text = self.text(name)?;
        // Every key of a task.toml has a default.
        if text.trim().is_empty() {
            return Some(Section::new(self.collector, Places::default(), Value::Null));
        }
        let read = spec::read_document(&self.path(name).display().to_string(), text.as_bytes(), format);
        let (value, places) =
            read.map_err(|diagnostics| diagnostics.0.into_iter().for_each(|f| self.collector.diagnostic(f))).ok()?;
        Some(Section::new(self.collector, places, value))
    }
}
