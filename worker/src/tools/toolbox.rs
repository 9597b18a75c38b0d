//! From an eval's entries to the tools of one trial, and the checks that every call passes.

use std::sync::Arc;

use async_trait::async_trait;
use evalq_shared::exact_json::ExactJson;
use evalq_shared::json_schema::Schema;
use evalq_shared::plan::Plan;
use evalq_shared::sample::TaskState;
use evalq_shared::spec::ToolEntry;
use evalq_shared::template::{Context, Templates};
use evalq_shared::transcript::{ToolCall, ToolResult};
use indexmap::IndexMap;
use serde_json::json;

use super::command::CommandBlueprint;
use super::guard::Guard;
use super::run_scorer::RunScorerBlueprint;
use super::{Call, DeferredTool, Tool, answer, mistake};
use crate::Setback;
use crate::engine::Host;
use crate::models::{ToolDefinition, ToolKind, parse_arguments};

pub const SUBMIT: &str = "submit";

/// A run's tools, ready to be built for each trial.
pub struct Blueprints {
    entries: Vec<Blueprint>,
    templates: Arc<Templates>,
}

struct Blueprint {
    key: String,
    entry: ToolEntry,
    source: Arc<dyn DeferredTool>,
    guard: Arc<Guard>,
}

impl Blueprints {
    pub fn new(plan: &Arc<Plan>, host: &Host) -> Result<Self, String> {
        let mut entries = Vec::new();
        for (key, own) in &plan.eval.tools {
            let entry = plan.tool(key, own);
            let (plan, templates) = (plan.clone(), host.templates.clone());
            let source: Arc<dyn DeferredTool> = match (entry.builtin.as_deref(), &entry.native) {
                (_, Some(name)) => Arc::new(Fixed::native(name, &entry)),
                (Some("run_scorer"), _) => Arc::new(RunScorerBlueprint { entry: entry.clone(), plan, templates }),
                (Some("bash") | None, _) => Arc::new(CommandBlueprint::new(&entry, plan.library.get(key), templates)),
                (Some(name), _) => {
                    host.registry.tools.get(name).ok_or(format!("this worker has no tool `{name}`"))?.clone()
                }
            };
            entries.push(Blueprint { key: key.clone(), guard: Arc::new(Guard::new(&entry)?), entry, source });
        }
        let takes_answer = plan.eval.submit.takes_answer();
        if let Some(message) = plan.eval.submit.message().filter(|_| takes_answer || !entries.is_empty()) {
            let source = Arc::new(Fixed::submit(message, takes_answer));
            entries.push(Blueprint { key: SUBMIT.into(), entry: ToolEntry::default(), source, guard: Arc::default() });
        }
        Ok(Self { entries, templates: host.templates.clone() })
    }

    pub fn build(&self, state: &TaskState) -> Result<Toolbox, String> {
        let mut toolbox = Toolbox::default();
        if !self.entries.is_empty() {
            let context = Context::new(state);
            for blueprint in &self.entries {
                let added = self.add(&mut toolbox, blueprint, state, &context);
                added.map_err(|why| format!("the tool `{}` cannot be built: {why}", blueprint.key))?;
            }
        }
        Ok(toolbox)
    }

    fn add(
        &self,
        toolbox: &mut Toolbox,
        blueprint: &Blueprint,
        state: &TaskState,
        context: &Context,
    ) -> Result<(), String> {
        let Blueprint { key, entry, source, guard } = blueprint;
        if let Some(when) = &entry.when
            && !self.templates.holds(when, context).map_err(|error| error.to_string())?
        {
            return Ok(());
        }
        let Some(tool) = source.build(state)? else { return Ok(()) };
        let mut kind = tool.definition();
        let mut checked_by = None;
        if let ToolKind::Function { description, schema } = &mut kind {
            // An answer that is a number, and not text, is still an answer.
            checked_by = (key != SUBMIT).then(|| Schema::compile(schema)).transpose()?;
            // `run_scorer` puts the entry's description before its list of scorers.
            if let (Some(own), false) = (&entry.description, entry.builtin.as_deref() == Some("run_scorer")) {
                *description = self.templates.render(own, context).map_err(|error| error.to_string())?;
            }
        }
        toolbox.definitions.push(ToolDefinition { name: key.clone(), kind });
        toolbox.tools.insert(key.clone(), Built { tool, schema: checked_by, guard: guard.clone() });
        Ok(())
    }
}

/// One trial's tools.
#[derive(Default)]
pub struct Toolbox {
    definitions: Vec<ToolDefinition>,
    tools: IndexMap<String, Built>,
}

struct Built {
    tool: Box<dyn Tool>,
    schema: Option<Schema>,
    guard: Arc<Guard>,
}

type Checked<'a> = Result<(&'a dyn Tool, ExactJson), String>;

impl Toolbox {
    pub fn definitions(&self) -> &[ToolDefinition] {
        &self.definitions
    }

    pub fn offers(&self, name: &str) -> bool {
        self.tools.contains_key(name)
    }

    pub fn offers_submit(&self) -> bool {
        self.offers(SUBMIT)
    }

    /// The call's flags, and either its tool and arguments or what is wrong with it. A refused call is flagged too.
    pub fn check(&self, call: &ToolCall) -> (Vec<String>, Checked<'_>) {
        let Some(Built { tool, schema, guard }) = self.tools.get(&call.name) else {
            let known = Vec::from_iter(self.tools.keys().map(String::as_str)).join(", ");
            return (Vec::new(), Err(format!("there is no tool `{}`; the tools are: {known}", call.name)));
        };
        // Some servers send no text at all for a call without arguments.
        let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
        let arguments = match parse_arguments(text) {
            Ok(arguments) => arguments,
            Err(error) => {
                let flags = guard.flags(&ExactJson::Text(text.into()));
                return (flags, Err(format!("the arguments are not valid JSON: {error}")));
            }
        };
        let verdict = if guard.denies(&arguments) {
            Err("this call is not allowed".into())
        } else if !matches!(arguments, ExactJson::Map(_)) {
            Err("the arguments must be a JSON object".into())
        } else {
            let fits = schema.as_ref().map_or(Ok(()), |schema| schema.check(&arguments.rounded()));
            fits.map_err(|why| format!("the arguments do not fit the tool's schema: {why}"))
        };
        (guard.flags(&arguments), verdict.map(|()| (tool.as_ref(), arguments)))
    }
}

/// A tool that is the same in every trial and always gives the same result.
#[derive(Clone)]
struct Fixed {
    kind: ToolKind,
    result: ToolResult,
}

impl Fixed {
    fn submit(message: &str, takes_answer: bool) -> Self {
        let (description, schema) = if takes_answer {
            let answer = json!({"type": "string", "description": "The final answer, and nothing else."});
            let schema = json!({"type": "object", "properties": {"answer": answer}, "required": ["answer"]});
            ("Ends the task with your final answer.".into(), schema)
        } else {
            let description = "Ends the task. It takes no arguments: give any final answer as text before you call it.";
            (description.into(), json!({"type": "object", "properties": {}}))
        };
        Self { kind: ToolKind::Function { description, schema }, result: answer(message) }
    }

    fn native(name: &str, entry: &ToolEntry) -> Self {
        let kind = ToolKind::Native { name: name.into(), options: entry.options.clone() };
        Self { kind, result: mistake("this tool is run by the provider, and cannot be called as a function") }
    }
}

impl DeferredTool for Fixed {
    fn build(&self, _: &TaskState) -> Result<Option<Box<dyn Tool>>, String> {
        Ok(Some(Box::new(self.clone())))
    }
}

#[async_trait]
impl Tool for Fixed {
    fn definition(&self) -> ToolKind {
        self.kind.clone()
    }

    async fn call(&self, _: Call<'_>) -> Result<ToolResult, Setback> {
        Ok(self.result.clone())
    }
}
