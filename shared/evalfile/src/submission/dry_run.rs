//! Renders for each sample all that its trials will, so that a mistake shows before any model is called.

use evalq_core::diagnostics::excerpt;
use evalq_core::sample::{Sample, TaskState};
use evalq_core::transcript::{Message, Reply};
use serde_json::json;

use super::assets::Assets;
use super::{EmptyPathPart, gap_in};
use crate::dataset::{Problem, Renderer, text_of};
use crate::spec::{AssetUse, Eval, FileUse, TemplateSource, TemplateUse, Uses};
use crate::template::{Context, TemplateError, is_template};

/// Compiling a tool's schema takes longer than all else for a row. Past this many rows it is only rendered.
const ROWS_WITH_SCHEMA_CHECKS: usize = 10_000;
/// The group of a sample for which `group_by` gives nothing.
const NO_GROUP: &str = "(none)";

pub(super) struct DryRun<'a> {
    eval: &'a Eval,
    renderer: &'a Renderer,
    templates: Vec<TemplateUse<'a>>,
    /// Those that depend on the row.
    files: Vec<FileUse<'a>>,
    rows: usize,
}

impl<'a> DryRun<'a> {
    /// For the task that this sample has. Copies the files that do not depend on the row, and tells what fails there.
    pub fn new(eval: &'a Eval, sample_id: &str, renderer: &'a Renderer, assets: &mut Assets) -> (Self, Vec<Problem>) {
        let Uses { templates, files, .. } = eval.uses(sample_id);
        let (files, fixed): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_template(file.name));
        let problems = fixed.iter().filter_map(|file| require(file, file.name, assets).err()).collect();
        (Self { eval, renderer, templates, files, rows: 0 }, problems)
    }

    /// Also sets the sample's group and cluster.
    pub fn run(&mut self, sample: &mut Sample, assets: &mut Assets) -> Result<(), Problem> {
        (sample.group, sample.cluster) = (None, None);
        if !self.templates.is_empty() {
            self.render_for_trial(sample)?;
        }
        let Eval { group_by, cluster_by, params, .. } = self.eval;
        if self.files.is_empty() && group_by.is_none() && cluster_by.is_none() {
            return Ok(());
        }
        // These hold for all of a sample's trials, so they can read nothing that only a trial knows.
        let Sample { id, row, input, target, choices, .. } = &*sample;
        let names = json!({"row": row, "params": params, "sample_id": id, "input": input, "target": target, "choices": choices});
        let context = Context::new(&names);
        let templates = &self.renderer.templates;
        for file in &self.files {
            let name = templates.render(file.name, &context).map_err(|error| Problem::at(&file.path, error))?;
            let refuse = |advice| {
                let cause = format!("an empty cell makes this path `{}`; {advice}", excerpt(&name));
                Err(Problem::at(&file.path, cause))
            };
            match gap_in(&name, file.name, templates, &names).map(|gap| (gap, assets.is_folder(&name))) {
                Some(_) if !matches!(file.wanted, AssetUse::Anything | AssetUse::Trajectory) => {
                    return refuse("fill the cell, since this needs a folder");
                }
                Some((EmptyPathPart::Part, Some(true))) => {
                    return refuse("that is a folder, so say with `{% if %}` whether such a row gets it or nothing");
                }
                None | Some((_, Some(false))) => require(file, &name, assets)?,
                Some((_, None)) if row_names_the_file(file.name, &name) => require(file, &name, assets)?,
                Some(_) => {}
            }
        }
        let label = |key, expression: &Option<String>| {
            let value = expression.as_ref().map(|expression| templates.evaluate(expression, &context)).transpose();
            value.map(|value| Some(text_of(value?).trim().to_owned())).map_err(|error| Problem::at(&[key], error))
        };
        sample.group = label("group_by", group_by)?.map(|name| if name.is_empty() { NO_GROUP.into() } else { name });
        sample.cluster = label("cluster_by", cluster_by)?;
        Ok(())
    }

    fn render_for_trial(&mut self, sample: &Sample) -> Result<(), Problem> {
        self.rows += 1;
        let mut state = TaskState::new(sample.clone(), 1, self.eval.params.clone());
        state.output = "0".into();
        state.messages = state.input.messages();
        state.messages.push(Message::Assistant(Reply { content: state.output.clone(), ..Reply::default() }));
        let context = Context::new(&state);
        for used in &self.templates {
            match used.dry_run(&self.renderer.templates, &context, self.rows <= ROWS_WITH_SCHEMA_CHECKS) {
                Err(error) if !may_be_due_to_the_reply(used, &error) => return Err(Problem::at(&used.path, error)),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Then a file that is missing is a mistake, whatever else in its path is empty.
fn row_names_the_file(template: &str, path: &str) -> bool {
    let stem = path.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or_default();
    template.rsplit('/').next().is_some_and(|last| last.contains("}}")) && !stem.trim().is_empty()
}

fn require(file: &FileUse, name: &str, assets: &mut Assets) -> Result<(), Problem> {
    assets.require(name, file.wanted).map_err(|cause| Problem::at(&file.path, cause))
}

/// A dry run can only make the reply up.
fn may_be_due_to_the_reply(used: &TemplateUse, error: &TemplateError) -> bool {
    let (TemplateSource::Text(code) | TemplateSource::Expression(code)) = used.source else { return false };
    used.late && error.may_be_due_to_the_reply(code)
}
