//! Reads an ATIF trajectory as the conversation that an agent, or the built-in loop, goes on from.

use std::io::Read;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::limits::MAX_ROW_BYTES;
use crate::text::decoded;

#[derive(Debug, Default)]
pub struct History {
    pub messages: Vec<HistoryMessage>,
    /// Each is replaced by a note.
    pub has_images: bool,
}

/// As a recipe's templates read it.
#[derive(Debug, Default, Serialize)]
pub struct HistoryMessage {
    pub(crate) role: &'static str,
    pub(crate) content: String,
    pub(crate) tool_calls: Vec<Call>,
    /// These three are of the call that a tool's message answers.
    pub(crate) id: String,
    pub(crate) name: String,
    free_form: bool,
    /// A result that answers no call, as a message of the user's.
    #[serde(skip)]
    pub is_observation: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Value,
    /// The arguments are one text, and not JSON.
    pub free_form: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `steps`")]
struct Trajectory {
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    source: Source,
    message: Content,
    tool_calls: Option<Vec<ToolCall>>,
    observation: Option<Observation>,
    #[serde(default)]
    extra: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Source {
    System,
    User,
    Agent,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "this must be text, or a list of parts")]
enum Content {
    Text(String),
    Parts(Vec<Map<String, Value>>),
}

#[derive(Deserialize)]
struct ToolCall {
    tool_call_id: String,
    function_name: String,
    arguments: Map<String, Value>,
}

#[derive(Deserialize)]
struct Observation {
    results: Vec<Observed>,
}

#[derive(Deserialize)]
struct Observed {
    source_call_id: Option<String>,
    content: Option<Content>,
}

/// The error names the place in the file.
pub fn read(atif: impl Read) -> Result<History, String> {
    let mut bytes = Vec::new();
    decoded(atif).take(MAX_ROW_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() > MAX_ROW_BYTES {
        return Err(format!("a trajectory may be at most {} MiB", MAX_ROW_BYTES >> 20));
    }
    History::of(&bytes).map_err(|why| format!("this is not an ATIF trajectory: {why}"))
}

impl History {
    fn of(bytes: &[u8]) -> Result<Self, String> {
        let mut json = serde_json::Deserializer::from_slice(bytes);
        let Trajectory { steps } = serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string())?;
        json.end().map_err(|error| error.to_string())?;
        if steps.is_empty() {
            return Err("it has no steps".into());
        }
        let mut history = Self::default();
        for (at, step) in steps.into_iter().enumerate() {
            if !matches!(step.source, Source::Agent) && step.tool_calls.iter().flatten().next().is_some() {
                return Err(format!("steps[{at}]: only an agent's step may have `tool_calls`"));
            }
            history.add(step);
        }
        Ok(history)
    }

    fn add(&mut self, step: Step) {
        let tool_calls = Vec::from_iter(step.tool_calls.into_iter().flatten().map(|call| {
            let details = &step.extra["tool_call_details"][&call.tool_call_id];
            let text = details.get("raw_arguments").filter(|_| details["item_type"] == "custom_tool_call");
            let arguments = text.cloned().unwrap_or(call.arguments.into());
            Call { id: call.tool_call_id, name: call.function_name, arguments, free_form: text.is_some() }
        }));
        let mut results = step.observation.map(|observation| observation.results).unwrap_or_default();
        // Every API insists on a result for each call.
        let mut answers = Vec::from_iter(tool_calls.iter().map(|Call { id, name, free_form, .. }| {
            let own = results.extract_if(.., |result| result.source_call_id.as_ref() == Some(id));
            let texts = Vec::from_iter(own.map(|result| result.content.map(|it| self.text(it)).unwrap_or_default()));
            let content = if texts.is_empty() { "[no output recorded]".into() } else { texts.join("\n") };
            let (id, name, free_form) = (id.clone(), name.clone(), *free_form);
            HistoryMessage { role: "tool", content, id, name, free_form, ..HistoryMessage::default() }
        }));
        for content in results.into_iter().filter_map(|result| result.content) {
            let content = self.text(content);
            answers.push(HistoryMessage { role: "user", content, is_observation: true, ..HistoryMessage::default() });
        }
        let role = match step.source {
            Source::System => "system",
            Source::User => "user",
            Source::Agent => "assistant",
        };
        let said = HistoryMessage { role, content: self.text(step.message), tool_calls, ..HistoryMessage::default() };
        let has_content =
            |it: &HistoryMessage| it.role == "tool" || !it.content.is_empty() || !it.tool_calls.is_empty();
        self.messages.extend([said].into_iter().chain(answers).filter(has_content));
    }

    fn text(&mut self, content: Content) -> String {
        match content {
            Content::Text(text) => text,
            Content::Parts(parts) => {
                let texts = Vec::from_iter(parts.iter().map(|part| part.get("text").and_then(Value::as_str)));
                self.has_images |= texts.contains(&None);
                Vec::from_iter(texts.into_iter().map(|text| text.unwrap_or("[image omitted]"))).join("\n")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_call_gets_a_result_whatever_the_encoding() {
        let call = |id| json!({"tool_call_id": id, "function_name": "f", "arguments": {}});
        let results = json!([{"content": "seen"}, {"source_call_id": "b", "content": [{"type": "image"}]}]);
        let steps = json!({"steps": [
            {"source": "user", "message": "é"},
            {"source": "agent", "message": "", "tool_calls": [call("a"), call("b")], "observation": {"results": results}},
            {"source": "system", "message": ""},
        ]});
        let text = format!("\u{feff}{steps}");
        for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
            let history = read(&*bytes).unwrap();
            let outline =
                Vec::from_iter(history.messages.iter().map(|it| format!("{}{}: {}", it.role, it.id, it.content)));
            let expected =
                ["user: é", "assistant: ", "toola: [no output recorded]", "toolb: [image omitted]", "user: seen"];
            assert_eq!((outline, history.has_images), (expected.map(String::from).into(), true));
        }
    }

    #[test]
    fn a_fault_is_named_with_its_place() {
        let call = r#"[{"tool_call_id": "a", "function_name": "f", "arguments": {}}]"#;
        for (steps, words) in [
            ("".into(), "no steps"),
            (r#"{"source": "assistant", "message": ""}"#.into(), "steps[0].source"),
            (r#"{"source": "user", "content": "a"}"#.into(), "missing field `message`"),
            (r#"{"source": "user", "message": 5}"#.into(), "steps[0].message: this must be text"),
            (format!(r#"{{"source": "user", "message": "", "tool_calls": {call}}}"#), "only an agent's step"),
            (r#"]} {"steps": ["#.into(), "trailing characters"),
        ] {
            let why = read(format!(r#"{{"steps": [{steps}]}}"#).as_bytes()).unwrap_err();
            assert!(why.contains(words), "{why}");
        }
    }
}
