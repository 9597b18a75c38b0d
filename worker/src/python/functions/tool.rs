//! A tool that calls a function.

use std::sync::Arc;

use async_trait::async_trait;
use evalq_core::plan::FunctionTool as Spec;
use evalq_core::transcript::{ToolKind, ToolResult};
use evalq_core::words::shortened;
use evalq_evalfile::template::Context;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{Functions, request};
use crate::context::{TrialContext, TrialError};
use crate::python::Failure;
use crate::sandboxes::DEFAULT_MAX_OUTPUT;
use crate::tools::{BuildTool, Call, Tool, mistake};

#[derive(Clone, Deserialize)]
pub(super) struct Definition {
    description: String,
    schema: Value,
}

impl From<Definition> for ToolKind {
    fn from(Definition { description, schema }: Definition) -> Self {
        Self::Function { description, schema }
    }
}

pub struct FunctionBlueprint {
    function: Arc<Function>,
    /// Of a tool that is not deferred.
    definition: OnceCell<Option<Definition>>,
}

struct Function {
    functions: Arc<Functions>,
    spec: Spec,
}

impl Function {
    async fn request<T: DeserializeOwned>(
        &self,
        method: &'static str,
        arguments: String,
        trial: &TrialContext,
    ) -> Result<T, Failure> {
        let Spec { function, schema, deferred, .. } = &self.spec;
        let more = json!({"deferred": deferred, "has_schema": schema.is_some(), "arguments": arguments});
        let pool = &self.functions.pools_for(trial).await?.calls;
        pool.request(request(method, function, (trial.state(), trial), more), trial).await
    }
}

impl FunctionBlueprint {
    pub fn new(functions: Arc<Functions>, spec: Spec) -> Self {
        Self { function: Arc::new(Function { functions, spec }), definition: OnceCell::new() }
    }
}

#[async_trait]
impl BuildTool for FunctionBlueprint {
    async fn build(&self, trial: &TrialContext) -> Result<Option<Box<dyn Tool>>, TrialError> {
        let spec = &self.function.spec;
        let describe = || self.function.request("describe", String::new(), trial);
        let definition = match spec.deferred {
            true => describe().await,
            false => self.definition.get_or_try_init(describe).await.cloned(),
        };
        let definition =
            definition.map_err(|failure| failure.of(&spec.function.function).outside("a deferred tool"))?;
        let Some(mut definition) = definition else { return Ok(None) };
        if let Some(schema) = &spec.schema {
            let rendered = trial.run.templates.render_value(schema, &Context::new(trial.state()));
            definition.schema = rendered.map_err(anyhow::Error::new)?;
        }
        Ok(Some(Box::new(FunctionTool { function: self.function.clone(), definition })))
    }
}

struct FunctionTool {
    function: Arc<Function>,
    definition: Definition,
}

#[async_trait]
impl Tool for FunctionTool {
    fn definition(&self) -> ToolKind {
        self.definition.clone().into()
    }

    async fn call(&self, Call { exact, trial, .. }: Call<'_>) -> Result<ToolResult, TrialError> {
        let spec = &self.function.spec;
        let most = spec.max_output.unwrap_or(DEFAULT_MAX_OUTPUT);
        match self.function.request::<ToolResult>("call_tool", exact.to_string(), trial).await {
            Ok(ToolResult { content, mut images, .. }) => {
                let (whole, content) = (content.len(), shortened(content, most, 0));
                for image in images.iter_mut().filter(|image| whole > most || !content.is_char_boundary(image.at)) {
                    image.at = content.len();
                }
                Ok(ToolResult { content, images, ..ToolResult::default() })
            }
            Err(Failure::Raised { kind, message }) if kind == "tool_error" => Ok(mistake(shortened(message, most, 0))),
            Err(timeout @ Failure::TimedOut(_)) => Ok(mistake(timeout.to_string())),
            Err(failure) => Err(failure.of(&spec.function.function)),
        }
    }
}
