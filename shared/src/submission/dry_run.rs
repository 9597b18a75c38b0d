//! Renders for each sample all that its trials will, so that a mistake shows before any model is called.

use super::assets::{Assets, Wanted};
use crate::dataset::{Problem, Renderer, mentions, text_of};
use crate::sample::{Sample, TaskState};
use crate::spec::{Eval, FileSource, Files, SandboxSpec, ScorerSpec, TemplateSource, TemplateUse};
use crate::template::{Context, TemplateError, is_template};
use crate::transcript::{Message, Reply};

/// Compiling a tool's schema takes longer than all else for a row. Past this many rows it is only rendered.
const ROWS_WITH_SCHEMA_CHECKS: usize = 10_000;
/// The group of a sample for which `group_by` gives nothing.
const NO_GROUP: &str = "(none)";

pub(super) struct DryRun<'a> {
    eval: &'a Eval,
    renderer: &'a Renderer,
    uses: Vec<TemplateUse<'a>>,
    /// The paths that depend on the row.
    paths: Vec<NamedPath<'a>>,
    rows: usize,
}

struct NamedPath<'a> {
    key: Vec<&'a str>,
    path: &'a str,
    wanted: Wanted,
}

impl<'a> DryRun<'a> {
    /// For the task that this sample has. Copies the files that do not depend on the row, and tells what fails there.
    pub fn new(eval: &'a Eval, sample_id: &str, renderer: &'a Renderer, assets: &mut Assets) -> (Self, Vec<Problem>) {
        let (mut paths, mut problems) = (Vec::new(), Vec::new());
        for named in named_paths(eval, sample_id) {
            let code = named.path.split('{').skip(1).filter_map(|tag| tag.split('}').next()).collect::<Vec<_>>();
            if !is_template(named.path) {
                problems.extend(assets.require(named.path, named.wanted).err().map(|e| Problem::at(&named.key, e)));
            } else if mentions(&code.join(" "), &["epoch", "interim", "output", "messages"]) {
                let cause =
                    "files are sent before the run starts, so a path can depend only on the sample and `params`";
                problems.push(Problem::at(&named.key, cause));
            } else {
                paths.push(named);
            }
        }
        (Self { eval, renderer, uses: eval.templates(sample_id).collect(), paths, rows: 0 }, problems)
    }

    /// Also sets the sample's group and cluster.
    pub fn run(&mut self, sample: &mut Sample, assets: &mut Assets) -> Result<(), Problem> {
        let Eval { group_by, cluster_by, params, .. } = self.eval;
        (sample.group, sample.cluster) = (None, None);
        if self.uses.is_empty() && group_by.is_none() && cluster_by.is_none() {
            return Ok(());
        }
        self.rows += 1;
        let mut state = TaskState::new(sample.clone(), 1, params.clone());
        state.output = "0".into();
        state.messages = state.input.messages();
        state.messages.push(Message::Assistant(Reply { content: state.output.clone(), ..Reply::default() }));
        let (templates, context) = (&self.renderer.templates, Context::new(&state));
        for used in &self.uses {
            if let TemplateSource::Schema(schema) = used.source {
                self.renderer.check_size(schema, &context).map_err(|cause| Problem::at(&used.path, cause))?;
            }
            match self.render(used, &context) {
                Err(error) if !may_be_due_to_the_reply(used, &error) => return Err(Problem::at(&used.path, error)),
                _ => {}
            }
        }
        for NamedPath { key, path, wanted } in &self.paths {
            let path = templates.render(path, &context).map_err(|error| Problem::at(key, error))?;
            assets.require(&path, *wanted).map_err(|cause| Problem::at(key, cause))?;
        }
        let label = |key, expression: &Option<String>| {
            let value = expression.as_ref().map(|expression| templates.evaluate(expression, &context)).transpose();
            value.map(|value| Some(text_of(value?).trim().to_owned())).map_err(|error| Problem::at(&[key], error))
        };
        sample.group = label("group_by", group_by)?.map(|name| if name.is_empty() { NO_GROUP.into() } else { name });
        sample.cluster = label("cluster_by", cluster_by)?;
        Ok(())
    }

    fn render(&self, used: &TemplateUse, context: &Context) -> Result<(), TemplateError> {
        let templates = &self.renderer.templates;
        match used.source {
            TemplateSource::Schema(schema) if self.rows > ROWS_WITH_SCHEMA_CHECKS => {
                let offered = used.when.is_none_or(|when| templates.holds(when, context) == Ok(true));
                if offered { templates.render_value(schema, context).map(drop) } else { Ok(()) }
            }
            _ => used.dry_run(templates, context),
        }
    }
}

/// A dry run can only make the reply up.
fn may_be_due_to_the_reply(used: &TemplateUse, error: &TemplateError) -> bool {
    let (TemplateSource::Text(code) | TemplateSource::Expression(code)) = used.source else { return false };
    used.late && error.may_be_due_to_the_reply(code)
}

/// Every file and folder that a sample's task names.
fn named_paths<'a>(eval: &'a Eval, sample_id: &str) -> Vec<NamedPath<'a>> {
    let (own, task, mut found) =
        (eval.overrides.get_key_value(sample_id), eval.task(sample_id), NamedPaths(Vec::new()));
    let holder = |is_own: bool| own.filter(|_| is_own).map_or_else(Vec::new, |(id, _)| vec!["overrides", id.as_str()]);
    for (name, tool) in &eval.tools {
        found.add(&["tools", name], &["script"], tool.script.as_ref(), Wanted::Script);
    }
    found.sandbox(&holder(own.is_some_and(|(_, own)| own.sandbox.is_some())), task.sandbox);
    for (name, scorer) in task.scorers {
        if let ScorerSpec::Command(command) = scorer {
            let key = [holder(own.is_some_and(|(_, own)| own.scorers.is_some())), vec!["scorers", name]].concat();
            found.add(&key, &["script"], command.script.as_ref(), Wanted::Script);
            found.files(&key, &command.files);
            command.sandbox.iter().for_each(|sandbox| found.sandbox(&key, sandbox));
        }
    }
    found.0
}

struct NamedPaths<'a>(Vec<NamedPath<'a>>);

impl<'a> NamedPaths<'a> {
    fn sandbox(&mut self, holder: &[&'a str], sandbox: &'a SandboxSpec) {
        let key = [holder, &["sandbox"]].concat();
        self.add(&key, &["build"], sandbox.build.as_ref(), Wanted::BuildContext);
        self.files(&key, &sandbox.files);
        for (name, service) in &sandbox.services {
            self.add(&key, &["services", name, "build"], service.build.as_ref(), Wanted::BuildContext);
        }
    }

    fn files(&mut self, holder: &[&'a str], files: &'a Files) {
        for (name, file) in files {
            if let FileSource::Path { path } = file {
                self.add(holder, &["files", name, "path"], Some(path), Wanted::Anything);
            }
        }
    }

    fn add(&mut self, holder: &[&'a str], steps: &[&'a str], path: Option<&'a String>, wanted: Wanted) {
        self.0.extend(path.map(|path| NamedPath { key: [holder, steps].concat(), path, wanted }));
    }
}
