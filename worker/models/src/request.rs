//! What a model is asked.

use evalq_shared::transcript::Message;
use serde_json::{Map, Value};

/// A tool as the model is told of it.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolDefinition {
    pub name: String,
    pub kind: ToolKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ToolKind {
    Function {
        description: String,
        schema: Value,
    },
    /// Run by the provider.
    Native {
        name: String,
        options: Map<String, Value>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// `provider/model`.
    pub model: &'a str,
    pub messages: &'a [Message],
    pub tools: &'a [ToolDefinition],
    pub generate: &'a Map<String, Value>,
    /// Only `replay` reads it.
    pub row: &'a Value,
}
