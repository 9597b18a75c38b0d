//! The models, templates and files that an eval names, wherever they stand in it.

use evalq_core::plan::{
    Agent, BuildOptions, CommandScorer, FileSource, Files, SandboxSpec, ScorerSpec, Step, Template, ToolEntry, User,
    Volumes,
};
use indexmap::IndexMap;
use serde_json::Value;

use super::collector::Key;
use super::{Eval, Override};
use crate::json_schema::Schema;
use crate::template::{Context, TemplateError, Templates, has_templates, is_template};

/// Something that a trial renders.
#[derive(Clone, Debug)]
pub(crate) struct TemplateUse<'a> {
    /// Its key in the file.
    pub path: Vec<String>,
    pub source: TemplateSource<'a>,
    /// It is rendered only where this expression holds.
    pub when: Option<&'a str>,
    /// It is rendered after the model has replied, so it may read `messages` that a dry run does not have.
    pub late: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TemplateSource<'a> {
    Text(&'a str),
    Expression(&'a str),
    Condition(&'a str),
    /// A tool's schema.
    Schema(&'a Value),
}

/// A file or folder beside the eval.
#[derive(Clone, Debug)]
pub(crate) struct FileUse<'a> {
    /// Its key in the file.
    pub path: Vec<String>,
    /// A template, unless it is a script's.
    pub name: &'a str,
    pub wanted: AssetUse,
}

/// What a file has to be where it is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AssetUse {
    Anything,
    ToolScript,
    ScorerScript,
    BuildContext,
    /// One whose Dockerfile has another name, or is elsewhere.
    Folder,
    Volume,
    /// Of Python.
    Module,
    /// In ATIF.
    Trajectory,
}

impl TemplateUse<'_> {
    /// Renders it as a trial would, and throws the result away. Compiling a schema takes far longer than that.
    pub fn dry_run(&self, templates: &Templates, context: &Context, compile_schema: bool) -> Result<(), TemplateError> {
        // A `when` that fails is reported by its own use.
        if self.when.is_some_and(|when| templates.holds(when, context) != Ok(true)) {
            return Ok(());
        }
        match self.source {
            TemplateSource::Text(template) => templates.render(template, context).map(drop),
            TemplateSource::Condition(condition) => templates.holds(condition, context).map(drop),
            TemplateSource::Expression(expression) => templates.evaluate(expression, context).map(drop),
            TemplateSource::Schema(schema) => match templates.render_value(schema, context)? {
                schema if compile_schema => Schema::compile(&schema).map(drop).map_err(TemplateError::new),
                _ => Ok(()),
            },
        }
    }
}

impl Eval {
    /// What any trial renders and reads, each part once.
    pub(super) fn all_uses(&self) -> Uses<'_> {
        let mut uses = Uses::default();
        uses.common(self);
        for parts in self.parts() {
            let key = Key::default().extend(&parts.key);
            parts.sandbox.inspect(|sandbox| uses.sandbox(&key, sandbox));
            parts.scorers.inspect(|scorers| uses.scorers(&key, scorers));
            parts.agent.inspect(|agent| uses.agent(&key, agent));
        }
        self.overrides.iter().for_each(|(id, own)| uses.steps(&Key::top("overrides").join(id), &own.steps));
        uses
    }

    /// What a trial of this sample renders and reads. What makes the sample itself is left out.
    pub(crate) fn uses(&self, sample_id: &str) -> Uses<'_> {
        let own = self.overrides.get(sample_id);
        let holder = |is_own: fn(&Override) -> bool| match own {
            Some(own) if is_own(own) => Key::top("overrides").join(sample_id),
            _ => Key::default(),
        };
        let (task, mut uses) = (self.task(sample_id), Uses::default());
        uses.common(self);
        uses.sandbox(&holder(|own| own.sandbox.is_some()), task.sandbox);
        task.agent.inspect(|agent| uses.agent(&holder(|own| own.agent.is_some()), agent));
        uses.scorers(&holder(|own| own.scorers.is_some()), task.scorers);
        own.inspect(|own| uses.steps(&holder(|_| true), &own.steps));
        uses
    }
}

/// Each method takes the key of the map that holds its part.
#[derive(Default)]
pub(crate) struct Uses<'a> {
    pub templates: Vec<TemplateUse<'a>>,
    pub files: Vec<FileUse<'a>>,
    /// Each `env`, with the key of the map that holds it.
    pub(super) envs: Vec<(Key, &'a IndexMap<String, Template>)>,
    when: Option<&'a str>,
    late: bool,
}

impl<'a> Uses<'a> {
    /// The parts that no override replaces.
    pub(super) fn common(&mut self, eval: &'a Eval) {
        let top = Key::default();
        self.text(&top, &["system"], eval.system.as_ref());
        self.tools(&Key::top("tools"), &eval.tools);
        self.late = true;
        match &eval.user {
            Some(User::Lines(lines)) => {
                lines.iter().enumerate().for_each(|(n, line)| self.text(&top, &["user", &n.to_string()], Some(line)));
            }
            Some(User::From(expression)) => self.add(&top, &["user"], TemplateSource::Expression(expression)),
            Some(User::Model { system, .. }) => self.text(&top, &["user", "system"], Some(system)),
            None => {}
        }
        self.text(&top, &["monitor", "rubric"], eval.monitor.as_ref().map(|monitor| &monitor.rubric));
        self.late = false;
    }

    pub(super) fn tools(&mut self, holder: &Key, tools: &'a IndexMap<String, ToolEntry>) {
        for (name, tool) in tools {
            if let Some(when) = &tool.when {
                self.add(holder, &[name, "when"], TemplateSource::Condition(when));
            }
            self.file(holder, &[name, "script"], tool.script.as_ref(), AssetUse::ToolScript);
            self.when = tool.when.as_deref();
            self.text(holder, &[name, "description"], tool.description.as_ref());
            if let Some(schema) = tool.schema.as_ref().filter(|schema| has_templates(schema)) {
                self.add(holder, &[name, "schema"], TemplateSource::Schema(schema));
            }
            for (n, offered) in tool.scorers.iter().flatten().enumerate() {
                self.text(holder, &[name, "scorers", &n.to_string(), "description"], offered.description.as_ref());
            }
            self.when = None;
        }
    }

    pub(super) fn sandbox(&mut self, holder: &Key, sandbox: &'a SandboxSpec) {
        let key = holder.join("sandbox");
        self.text(&key, &["image"], sandbox.image.as_ref());
        self.build(&key, sandbox.build.as_ref(), &sandbox.build_options);
        self.volumes(&key, &sandbox.volumes);
        self.env(&key, &sandbox.env);
        self.files(&key, &sandbox.files);
        for (name, service) in &sandbox.services {
            let key = key.join("services").join(name);
            self.text(&key, &["image"], service.image.as_ref());
            self.build(&key, service.build.as_ref(), &service.build_options);
            self.volumes(&key, &service.volumes);
            self.env(&key, &service.env);
        }
    }

    fn build(&mut self, holder: &Key, folder: Option<&'a Template>, options: &BuildOptions) {
        let is_usual = options.dockerfile.is_none() && options.dockerfile_inline.is_none();
        self.file(holder, &["build"], folder, if is_usual { AssetUse::BuildContext } else { AssetUse::Folder });
    }

    fn volumes(&mut self, holder: &Key, volumes: &'a Volumes) {
        for (place, volume) in volumes {
            self.file(holder, &["volumes", place, "path"], volume.path.as_ref(), AssetUse::Volume);
        }
    }

    pub(super) fn agent(&mut self, holder: &Key, agent: &'a Agent) {
        let key = holder.join("agent");
        self.env(&key, &agent.env);
        self.file(&key, &["trajectory"], agent.trajectory.as_ref(), AssetUse::Trajectory);
        for (name, server) in &agent.mcp_servers {
            for (header, value) in &server.headers {
                self.text(&key, &["mcp_servers", name, "headers", header], Some(value));
            }
        }
    }

    pub(super) fn scorers(&mut self, holder: &Key, scorers: &'a IndexMap<String, ScorerSpec>) {
        self.late = true;
        for (name, scorer) in scorers {
            match scorer {
                ScorerSpec::Judge(judge) => {
                    for (key, text) in [("rubric", &judge.rubric), ("prompt", &judge.prompt), ("system", &judge.system)]
                    {
                        self.text(holder, &["scorers", name, key], text.as_ref());
                    }
                }
                ScorerSpec::Command(command) => self.command(&holder.join("scorers").join(name), command),
                _ => {}
            }
        }
        self.late = false;
    }

    fn command(&mut self, key: &Key, command: &'a CommandScorer) {
        self.file(key, &["script"], command.script.as_ref(), AssetUse::ScorerScript);
        self.env(key, &command.env);
        self.text(key, &["stdin"], command.stdin.as_ref());
        self.files(key, &command.files);
        command.sandbox.iter().for_each(|sandbox| self.sandbox(key, sandbox));
    }

    fn steps(&mut self, holder: &Key, steps: &'a [Step]) {
        for (index, step) in steps.iter().enumerate() {
            let key = holder.join("steps").join(index);
            self.files(&key, &step.files);
            if let Some(solution) = &step.solution {
                self.files(&key.join("solution"), &solution.files);
                self.env(&key.join("solution"), &solution.env);
            }
            step.verifier.iter().for_each(|verifier| self.command(&key.join("verifier"), verifier));
        }
    }

    fn env(&mut self, holder: &Key, env: &'a IndexMap<String, Template>) {
        env.iter().for_each(|(name, value)| self.text(holder, &["env", name], Some(value)));
        self.envs.push((holder.clone(), env));
    }

    fn files(&mut self, holder: &Key, files: &'a Files) {
        for (name, file) in files {
            match file {
                FileSource::Text(text) => self.text(holder, &["files", name], Some(text)),
                FileSource::Path { path } => {
                    self.file(holder, &["files", name, "path"], Some(path), AssetUse::Anything)
                }
            }
        }
    }

    fn file(&mut self, holder: &Key, steps: &[&str], name: Option<&'a String>, wanted: AssetUse) {
        self.text(holder, steps, name);
        self.files.extend(name.map(|name| FileUse { path: holder.extend(steps).0, name, wanted }));
    }

    fn text(&mut self, holder: &Key, steps: &[&str], template: Option<&'a Template>) {
        if let Some(template) = template.filter(|text| is_template(text)) {
            self.add(holder, steps, TemplateSource::Text(template));
        }
    }

    fn add(&mut self, holder: &Key, steps: &[&str], source: TemplateSource<'a>) {
        self.templates.push(TemplateUse { path: holder.extend(steps).0, source, when: self.when, late: self.late });
    }
}
