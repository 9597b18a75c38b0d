//! What an API needs so that an agent's request in it can go to a server of another, by way of evalq's own messages.

use evalq_core::transcript::{Reply, ToolCall, ToolDefinition, ToolKind};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::encoding::{object_or_empty, valid_name};
use super::provider::OUTPUT_LIMITS;
use crate::json::{Object, parse_json, text};

pub trait Translation: Sync {
    /// Adds one of the tools that a request offers. False for a kind that only this API's own models know.
    fn add_tool(&self, tool: &Value, tools: &mut Tools) -> bool;

    fn read_settings(&self, request: &Object) -> Settings;

    /// As `generate` would have them, less `max_tokens`. What is not set is `null`.
    fn write_settings(&self, settings: &Settings) -> Value;

    /// The response that holds a reply.
    fn response(&self, reply: &Reply, envelope: &Envelope) -> Value;
}

/// The settings that mean the same in every API. What is not set is `null`.
#[derive(Default)]
pub struct Settings {
    pub max_tokens: Option<u64>,
    pub temperature: Value,
    pub top_p: Value,
    /// A list of texts.
    pub stop: Value,
    pub tool_choice: ToolChoice,
    pub one_call_at_a_time: bool,
    /// That the reply must fit.
    pub schema: Option<Value>,
}

#[derive(Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Any,
    Named(String),
}

impl Settings {
    /// Those that every API names alike.
    pub fn common(request: &Object) -> Self {
        let choice = field(request, "tool_choice");
        let tool_choice = match choice["function"]["name"].as_str().or(choice["name"].as_str()) {
            Some(name) => ToolChoice::Named(qualified(text(&choice["namespace"]), name)),
            None => match choice.as_str().unwrap_or(text(&choice["type"])) {
                "none" => ToolChoice::None,
                "required" | "any" => ToolChoice::Any,
                _ => ToolChoice::Auto,
            },
        };
        Self {
            max_tokens: OUTPUT_LIMITS.into_iter().find_map(|name| field(request, name).as_u64()),
            temperature: field(request, "temperature").clone(),
            top_p: field(request, "top_p").clone(),
            one_call_at_a_time: field(request, "parallel_tool_calls") == false
                || choice["disable_parallel_tool_use"] == true,
            tool_choice,
            ..Self::default()
        }
    }

    /// Those that OpenAI's two APIs name alike. `named` writes the choice of one tool.
    pub fn for_openai(&self, named: impl FnOnce(&str) -> Value) -> Value {
        let tool_choice = match &self.tool_choice {
            ToolChoice::Auto => Value::Null,
            ToolChoice::None => "none".into(),
            ToolChoice::Any => "required".into(),
            ToolChoice::Named(name) => named(name),
        };
        json!({
            "temperature": self.temperature, "top_p": self.top_p, "tool_choice": tool_choice,
            "parallel_tool_calls": self.one_call_at_a_time.then_some(false),
        })
    }
}

pub fn field<'a>(request: &'a Object, name: &str) -> &'a Value {
    request.get(name).unwrap_or(&Value::Null)
}

/// What a response holds beside the reply.
pub struct Envelope<'a> {
    /// Differs from call to call.
    pub id: String,
    pub created: u64,
    pub model: &'a str,
    pub tools: Tools,
}

/// A tool's name as a transcript has it.
pub fn qualified(namespace: &str, name: &str) -> String {
    if ["", "functions"].contains(&namespace) { name.into() } else { format!("{namespace}.{name}") }
}

/// An agent's tools, each of which the model sees as a plain function.
#[derive(Default)]
pub struct Tools {
    pub definitions: Vec<ToolDefinition>,
    /// One for each definition.
    agents: Vec<AgentTool>,
}

#[derive(Clone, Default)]
pub struct AgentTool {
    pub namespace: String,
    pub name: String,
    pub form: Form,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Form {
    #[default]
    Function,
    /// Takes a text, which the model gives as the argument `input`.
    Freeform,
    /// Finds further tools.
    Search,
}

impl Tools {
    /// The model sees the tool under its own name if that is free.
    pub fn add(&mut self, tool: AgentTool, description: String, schema: Value) {
        let full_name = qualified(&tool.namespace, &tool.name);
        if self.find(&full_name).is_none() {
            let is_taken = self.definitions.iter().any(|other| other.name == tool.name);
            let name = if is_taken { accepted_name(&format!("{full_name}.")) } else { accepted_name(&tool.name) };
            self.definitions.push(ToolDefinition { name, kind: ToolKind::Function { description, schema } });
            self.agents.push(tool);
        }
    }

    pub fn add_function(&mut self, function: &Value, schema: &str) {
        let tool = AgentTool { name: text(&function["name"]).into(), ..AgentTool::default() };
        self.add(tool, text(&function["description"]).into(), function[schema].clone());
    }

    fn find(&self, full_name: &str) -> Option<usize> {
        self.agents.iter().position(|tool| qualified(&tool.namespace, &tool.name) == full_name)
    }

    pub fn name_for_model(&self, full_name: &str) -> String {
        match self.find(full_name) {
            Some(place) => self.definitions[place].name.clone(),
            None => accepted_name(full_name.rsplit('.').next().unwrap_or(full_name)),
        }
    }

    /// Rewrites a call in the agent's history as the model made it.
    pub fn for_model(&self, call: &mut ToolCall) {
        let is_freeform = match self.find(&call.name) {
            Some(place) => self.agents[place].form == Form::Freeform,
            // A request for a summary offers no tools.
            None => object_or_empty(&call.arguments) != call.arguments,
        };
        if is_freeform {
            call.arguments = json!({"input": call.arguments}).to_string();
        }
        call.name = self.name_for_model(&call.name);
    }

    /// The tool that the model called, and what it gets.
    pub fn for_agent(&self, call: &ToolCall) -> (AgentTool, String) {
        let tool = match self.definitions.iter().position(|definition| definition.name == call.name) {
            Some(place) => self.agents[place].clone(),
            None => AgentTool { name: call.name.clone(), ..AgentTool::default() },
        };
        let input = || Some(parse_json(call.arguments.as_bytes()).ok()?["input"].as_str()?.to_owned());
        let arguments = (tool.form == Form::Freeform).then(input).flatten();
        (tool, arguments.unwrap_or_else(|| call.arguments.clone()))
    }
}

/// The name itself if servers accept it. Else its start, made distinct by a hash.
fn accepted_name(name: &str) -> String {
    if valid_name(name) == name {
        return name.into();
    }
    let start = name.chars().take(54).map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' });
    format!("{}_{}", String::from_iter(start).trim_end_matches('_'), hex::encode(&Sha256::digest(name)[..4]))
}
