//! A tool call's `input`, which this API alone sends as JSON and not as text.
//!
//! Input that a `Value` would change, such as a long number or broken JSON, is held as text while it is in evalq. So
//! the tool, the agent and the model itself all get what the model wrote.

use evalq_core::exact_json::ExactJson;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::json::{items_mut, parse_arguments, parse_json, set};

/// The input as a `Value`, or as text where a `Value` would change it.
pub fn exact(written: &str) -> Value {
    let unchanged = |exact: ExactJson| {
        let (value, text) = (exact.rounded(), exact.to_string());
        (value.is_object() && serde_json::to_string(&value).ok() == Some(text)).then_some(value)
    };
    parse_arguments(written).ok().and_then(unchanged).unwrap_or_else(|| written.into())
}

/// A whole response, with each call's input read by [`exact`].
pub fn read_response(body: &[u8]) -> serde_json::Result<Value> {
    #[derive(Default, Deserialize)]
    struct Written {
        content: Vec<Block>,
    }
    #[derive(Deserialize)]
    struct Block {
        input: Option<Box<RawValue>>,
    }
    let mut response = parse_json(body)?;
    let written: Written = serde_json::from_slice(body).unwrap_or_default();
    for (block, Block { input }) in items_mut(response.get_mut("content")).zip(written.content) {
        if let Some(input) = input.filter(|_| block["type"] == "tool_use" && block["input"].is_object()) {
            set(block, "input", exact(input.get()));
        }
    }
    Ok(response)
}

/// The response as the API would have sent it.
pub fn write_response(response: &Value) -> Option<String> {
    let ExactJson::Map(mut fields) = response.to_string().parse().ok()? else { return None };
    let ExactJson::List(blocks) = fields.get_mut("content")? else { return None };
    for block in blocks {
        if let ExactJson::Map(block) = block
            && let Some(input) = block.get_mut("input")
            && let Some(Ok(written)) = input.as_scalar().map(parse_arguments)
        {
            *input = written;
        }
    }
    Some(ExactJson::Map(fields).to_string())
}
