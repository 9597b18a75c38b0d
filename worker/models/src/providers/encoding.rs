//! What the APIs share in writing a request. It borrows from the transcript, which is sent again on every turn.

use evalq_core::transcript::{Image, Piece};
use serde::de::IgnoredAny;
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::json::{Object, arguments, set, text};

/// Stands in for a message with nothing in it, which many servers reject.
pub const NOTHING: &str = "(no content)";

/// The settings and an API's own fields as one object. A setting of `null` is left out, which removes a default.
pub fn body(mut settings: Object, fields: impl Serialize) -> serde_json::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Body<T> {
        #[serde(flatten)]
        settings: Object,
        #[serde(flatten)]
        fields: T,
    }
    settings.retain(|_, value| !value.is_null());
    serde_json::to_vec(&Body { settings, fields })
}

pub fn rename_max_tokens(settings: &mut Object, field: &str) {
    if let Some(limit) = settings.shift_remove("max_tokens") {
        settings.entry(field).or_insert(limit);
    }
}

/// A hosted tool's entry in `tools`: the defaults with the eval's options laid over them.
pub fn native_tool(mut defaults: Value, options: &Object) -> Value {
    if let Value::Object(fields) = &mut defaults {
        fields.extend(options.clone());
    }
    defaults
}

/// Servers reject a blank text.
pub fn pieces<'a>(content: &'a str, images: &'a [Image]) -> impl Iterator<Item = Piece<'a>> {
    Piece::all(content, images).filter(|piece| !matches!(piece, Piece::Text(text) if text.trim().is_empty()))
}

pub struct DataUrl<'a>(pub &'a Image);

impl Serialize for DataUrl<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&format_args!("data:{};base64,{}", self.0.media_type, self.0.data))
    }
}

/// Servers parse the arguments of earlier calls, and would reject every later request over one that is broken.
/// The model learns of its mistake from the tool's message.
pub fn object_or_empty(arguments: &str) -> &str {
    let is_object = arguments.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(arguments).is_ok();
    if is_object { arguments } else { "{}" }
}

/// They would do the same over a made-up name such as `browser.open`.
pub fn valid_name(name: &str) -> &str {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    if (1..=64).contains(&name.len()) && name.bytes().all(is_allowed) { name } else { "invalid_name" }
}

/// [`valid_name`], for a call in the provider's own JSON.
pub fn repair_name(call: &mut Value) {
    set(call, "name", valid_name(text(&call["name"])).to_owned());
}

/// The same, and [`object_or_empty`].
pub fn repair_call(call: &mut Value) {
    repair_name(call);
    set(call, "arguments", object_or_empty(&arguments(&call["arguments"])));
}

/// A message's content: plain text, or a list of an API's parts where there are images.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Content<'a, P> {
    Text(&'a str),
    Parts(Vec<P>),
}

impl<'a, P> Content<'a, P> {
    pub fn new(text: &'a str, images: &'a [Image], part: impl FnMut(Piece<'a>) -> P) -> Self {
        if images.is_empty() { Self::Text(text) } else { Self::Parts(pieces(text, images).map(part).collect()) }
    }
}
