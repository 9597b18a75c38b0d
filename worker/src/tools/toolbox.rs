//! From an eval's entries to the tools of one trial, and the checks that every call passes.

use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use async_trait::async_trait;
use evalq_core::exact_json::ExactJson;
use evalq_core::plan::{FunctionTool, Plan, SUBMIT, ToolSource, ToolSpec};
use evalq_core::sample::TaskState;
use evalq_core::transcript::{ToolCall, ToolDefinition, ToolKind, ToolResult};
use evalq_evalfile::json_schema::Schema;
use evalq_evalfile::template::{Context, Templates};
use indexmap::IndexMap;

use super::command::CommandBlueprint;
use super::guard::Guard;
use super::run_scorer::RunScorerBlueprint;
use super::{Call, DeferredTool, Tool, answer, mistake, submit};
use crate::context::{TrialContext, TrialError};
use crate::models::parse_arguments;

/// A run's tools, ready to be built for each trial.
pub struct Blueprints {
    entries: Vec<Blueprint>,
    templates: Arc<Templates>,
}

struct Blueprint {
    key: String,
    spec: ToolSpec,
    source: Arc<dyn BuildTool>,
    guard: Arc<Guard>,
}

/// A [`DeferredTool`] that may have to wait.
#[async_trait]
pub trait BuildTool: Send + Sync {
    async fn build(&self, trial: &TrialContext) -> Result<Option<Box<dyn Tool>>, TrialError>;
}

#[async_trait]
impl BuildTool for Arc<dyn DeferredTool> {
    async fn build(&self, trial: &TrialContext) -> Result<Option<Box<dyn Tool>>, TrialError> {
        DeferredTool::build(&**self, trial.state()).map_err(TrialError::permanent)
    }
}

fn from_deferred(tool: impl DeferredTool + 'static) -> Arc<dyn BuildTool> {
    Arc::new(Arc::new(tool) as Arc<dyn DeferredTool>)
}

impl Blueprints {
    pub fn new(
        plan: &Arc<Plan>,
        templates: &Arc<Templates>,
        custom: &IndexMap<String, Arc<dyn DeferredTool>>,
        function: impl Fn(FunctionTool) -> Arc<dyn BuildTool>,
    ) -> anyhow::Result<Self> {
        let mut entries = Vec::new();
        for (key, spec) in &plan.tools {
            let (plan, templates, mut spec) = (plan.clone(), templates.clone(), spec.clone());
            let source = match spec.source.clone() {
                ToolSource::Function(spec) => function(spec),
                ToolSource::Command(command) => from_deferred(CommandBlueprint { spec: Arc::new(command), templates }),
                ToolSource::RunScorer(offer) => {
                    // It puts its list of scorers after the description.
                    from_deferred(RunScorerBlueprint { offer, introduction: spec.description.take(), plan, templates })
                }
                ToolSource::Native { name, options } => {
                    let result = mistake("this tool is run by the provider, and cannot be called as a function");
                    from_deferred(Fixed { kind: ToolKind::Native { name, options }, result })
                }
                ToolSource::Submit { message, takes_answer } => {
                    from_deferred(Fixed { kind: submit::definition(takes_answer), result: answer(message) })
                }
                ToolSource::Custom(name) => {
                    Arc::new(custom.get(&name).with_context(|| format!("this worker has no tool `{name}`"))?.clone())
                }
            };
            entries.push(Blueprint { key: key.clone(), guard: Arc::new(Guard::new(&spec)?), spec, source });
        }
        Ok(Self { entries, templates: templates.clone() })
    }

    pub async fn build(&self, trial: &TrialContext) -> Result<Toolbox, TrialError> {
        let mut toolbox = Toolbox::default();
        if !self.entries.is_empty() {
            let context = Context::new(trial.state());
            for blueprint in &self.entries {
                self.add(&mut toolbox, blueprint, trial, &context).await.map_err(|error| match error {
                    TrialError::Permanent(why) => {
                        why.context(format!("the tool `{}` cannot be built", blueprint.key)).into()
                    }
                    other => other,
                })?;
            }
        }
        Ok(toolbox)
    }

    async fn add(
        &self,
        toolbox: &mut Toolbox,
        blueprint: &Blueprint,
        trial: &TrialContext,
        context: &Context,
    ) -> Result<(), TrialError> {
        let Blueprint { key, spec, source, guard } = blueprint;
        if let Some(when) = &spec.when
            && !self.templates.holds(when, context).map_err(anyhow::Error::new)?
        {
            return Ok(());
        }
        let Some(tool) = source.build(trial).await? else { return Ok(()) };
        let mut kind = tool.definition();
        if let (ToolKind::Function { description, .. }, Some(own)) = (&mut kind, &spec.description) {
            *description = self.templates.render(own, context).map_err(anyhow::Error::new)?;
        }
        Ok(toolbox.insert(key, kind, tool, guard.clone())?)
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
    /// Adds a tool, such as one that a unit test is about.
    pub fn with(mut self, name: &str, tool: Box<dyn Tool>) -> Result<Self, TrialError> {
        self.insert(name, tool.definition(), tool, Arc::default())?;
        Ok(self)
    }

    fn insert(&mut self, name: &str, kind: ToolKind, tool: Box<dyn Tool>, guard: Arc<Guard>) -> anyhow::Result<()> {
        let schema = match &kind {
            // An answer that is a number, and not text, is still an answer.
            ToolKind::Function { schema, .. } if name != SUBMIT => {
                Some(Schema::compile(schema).map_err(|why| anyhow!(why))?)
            }
            _ => None,
        };
        self.definitions.push(ToolDefinition { name: name.into(), kind });
        self.tools.insert(name.into(), Built { tool, schema, guard });
        Ok(())
    }

    /// What to offer the model.
    pub fn definitions(&self) -> &[ToolDefinition] {
        &self.definitions
    }

    pub fn offers(&self, name: &str) -> bool {
        self.tools.contains_key(name)
    }

    /// The call's flags, and either its tool and arguments or what is wrong with it. A refused call is flagged too.
    pub(super) fn check(&self, call: &ToolCall) -> (Vec<String>, Checked<'_>) {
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

    async fn call(&self, _: Call<'_>) -> Result<ToolResult, TrialError> {
        Ok(self.result.clone())
    }
}
