//! What a model is asked.

use evalq_core::transcript::{Message, ToolDefinition};
use serde_json::{Map, Value};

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
