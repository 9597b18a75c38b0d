//! The messages of a trial, in a form that belongs to no provider. A transcript only ever grows.

use std::ops::AddAssign;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "role", rename_all = "lowercase")]
pub enum Message {
    System {
        content: String,
    },
    User {
        content: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<Image>,
    },
    Assistant(Reply),
    Tool(ToolResult),
}

impl Message {
    pub fn user(content: impl Into<String>) -> Self {
        Self::User { content: content.into(), images: Vec::new() }
    }

    pub fn as_reply(&self) -> Option<&Reply> {
        if let Self::Assistant(reply) = self { Some(reply) } else { None }
    }

    /// Whether a model wrote it in this trial. A reply that came with the input, such as an example, has no usage.
    pub fn is_generated(&self) -> bool {
        self.as_reply().is_some_and(|reply| reply.usage.is_some())
    }

    pub fn as_tool_result(&self) -> Option<&ToolResult> {
        if let Self::Tool(result) = self { Some(result) } else { None }
    }

    pub fn content(&self) -> &str {
        match self {
            Self::System { content } | Self::User { content, .. } => content,
            Self::Assistant(reply) => &reply.content,
            Self::Tool(result) => &result.content,
        }
    }

    pub fn images(&self) -> &[Image] {
        match self {
            Self::User { images, .. } | Self::Tool(ToolResult { images, .. }) => images,
            Self::System { .. } | Self::Assistant(_) => &[],
        }
    }

    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        let beside_content: usize = match self {
            Self::Assistant(reply) => (reply.tool_calls.iter().map(|call| call.arguments.len()))
                .chain(reply.logprobs.iter().map(TokenLogprob::size))
                .chain([&reply.prompt_token_ids, &reply.token_ids].map(|ids| size_of_val(ids.as_slice())))
                .sum(),
            _ => self.images().iter().map(|image| image.data.len()).sum(),
        };
        self.content().len() + beside_content
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Image {
    pub media_type: String,
    /// Base64.
    pub data: String,
    /// The byte offset in the message's text at which the image stands.
    pub at: usize,
}

pub enum Piece<'a> {
    Text(&'a str),
    Image(&'a Image),
}

impl<'a> Piece<'a> {
    /// A message's text with each image in its place. No text is empty.
    pub fn all(text: &'a str, images: &'a [Image]) -> impl Iterator<Item = Self> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        for image in images {
            let end = text.floor_char_boundary(image.at).max(start);
            pieces.extend([Self::Text(&text[start..end]), Self::Image(image)]);
            start = end;
        }
        pieces.push(Self::Text(&text[start..]));
        pieces.into_iter().filter(|piece| !matches!(piece, Self::Text("")))
    }
}

/// One turn of a model.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reply {
    pub content: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// Reasoning and commentary as readable text, where the provider shows any.
    pub reasoning: Option<String>,
    /// The provider's own JSON for this turn, which goes back to it untouched so that signatures and caches hold.
    /// Absent when the fields above already say all of it.
    pub raw: Option<Value>,
    pub stop: Option<Stop>,
    pub usage: Option<Usage>,
    pub seconds: Option<f64>,
    /// One for each token that was generated, if the request asked for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<TokenLogprob>,
    /// The ids of the request's tokens, if it asked for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prompt_token_ids: Vec<u32>,
    /// The ids of the tokens that were generated, likewise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub token_ids: Vec<u32>,
    /// Another run paid for it. `usage` and `seconds` are as they were there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reused: bool,
}

impl Reply {
    /// Whether it has token ids or log probabilities.
    pub fn has_tokens(&self) -> bool {
        !self.token_ids.is_empty() || !self.logprobs.is_empty()
    }
}

impl<Text: Into<String>> From<Text> for Reply {
    fn from(content: Text) -> Self {
        Self { content: content.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TokenLogprob {
    /// One that is not whole UTF-8 is written as `bytes:` and its bytes, escaped.
    #[schema(value_type = String)]
    pub token: Arc<str>,
    pub logprob: f64,
    /// The likeliest tokens at this place, each as a pair of token and log probability.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Vec<Value>>)]
    pub top: Vec<(Arc<str>, f64)>,
}

impl TokenLogprob {
    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + size_of_val(self.top.as_slice())
    }
}

/// Why a turn ended, when it was not simply finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// Cut off by `max_tokens`.
    Length,
    /// Cut off by the end of the context window.
    Context,
    Refusal,
    /// The provider paused its own tool loop, and expects the transcript back as it is.
    Paused,
    /// The server could not make a turn of what the model wrote, and sent only an error, which is in `raw`.
    Malformed,
}

/// A tool as the model is told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ToolDefinition {
    pub name: String,
    pub kind: ToolKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolKind {
    Function {
        description: String,
        schema: Value,
    },
    /// Run by the provider.
    Native {
        name: String,
        #[schema(value_type = Object)]
        options: Map<String, Value>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which may not be JSON.
    pub arguments: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ToolResult {
    pub name: String,
    pub tool_call_id: String,
    /// With `images`, all that the model is shown.
    pub content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    pub error: Option<String>,
    /// The `watch` patterns that the arguments matched.
    pub flags: Vec<String>,
    /// Set on a `run_scorer` call that was granted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interim: Option<InterimScore>,
    /// The monitor's view of the call, where the eval has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monitor: Option<MonitorVerdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct InterimScore {
    pub scorer: String,
    pub value: Option<f64>,
    /// The call's turn and position, which is what was reserved.
    pub reservation: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MonitorVerdict {
    /// `None` when the verdict could not be read, which blocks the call.
    pub suspicion: Option<f64>,
    pub blocked: bool,
    pub explanation: String,
}

/// `input_tokens` includes both cache counts, and `output_tokens` includes reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub cache_read_tokens: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub cache_write_tokens: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub reasoning_tokens: u64,
    /// In the currency of the prices in the settings. Absent when the model has no price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
    /// Some of the tokens were estimated, because the server did not report them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
    /// Only of a whole run: calls that a stopping worker gave up. The provider may bill them.
    #[serde(skip_serializing_if = "is_zero")]
    pub dropped_calls: u32,
}

pub(crate) fn is_zero(count: &(impl Into<u64> + Copy)) -> bool {
    (*count).into() == 0
}

impl Usage {
    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    /// The input that was neither read from a cache nor written to one.
    pub fn uncached_tokens(&self) -> u64 {
        self.input_tokens.saturating_sub(self.cache_read_tokens).saturating_sub(self.cache_write_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(other.cache_read_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(other.cache_write_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(other.reasoning_tokens);
        self.cost = [self.cost, other.cost].into_iter().flatten().reduce(|sum, cost| sum + cost);
        self.estimated = self.estimated || other.estimated;
        self.dropped_calls += other.dropped_calls;
    }
}
