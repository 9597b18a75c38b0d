//! Reads an input: text, or chat messages in Inspect's or OpenAI's shape, whose images are then held in place.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalq_core::diagnostics::excerpt;
use evalq_core::sample::Input;
use evalq_core::transcript::{Image, Message, Reply, ToolCall, ToolResult};
use serde_json::{Map, Value};

use super::{MAX_IMAGE_BYTES, text_of};
use crate::limits::MAX_ROW_BYTES;

/// Gives the content of a file beside the eval, up to a size.
pub(crate) type ReadFile<'a> = &'a dyn Fn(&str, u64) -> Result<Vec<u8>, String>;

/// A few bytes of a row can name an image many times over.
const MAX_INPUT_IMAGE_BYTES: usize = 2 * MAX_ROW_BYTES;

pub(super) fn input(value: Value, read_file: ReadFile) -> Result<Input, String> {
    let mut reader = Reader { read_file, image_bytes: 0 };
    let input = match value {
        Value::Array(items) if items.iter().any(|item| item.get("role").is_some()) => {
            Input::Messages(items.into_iter().map(|item| reader.message(item)).collect::<Result<_, _>>()?)
        }
        Value::Array(parts) if parts.iter().all(Value::is_object) => {
            let (content, images) = reader.content(Value::Array(parts))?;
            Input::Messages(vec![Message::User { content, images }])
        }
        Value::Array(_) | Value::Object(_) => {
            return Err("the input must be text or a list of {role, content} messages; `| tojson` makes text".into());
        }
        scalar => Input::Text(text_of(scalar)),
    };
    require_content(&input)?;
    Ok(input)
}

pub(crate) fn require_content(input: &Input) -> Result<(), String> {
    let says_something = |message: &Message| match message {
        Message::System { .. } => false,
        Message::User { images, .. } if !images.is_empty() => true,
        other => !other.content().trim().is_empty(),
    };
    match input {
        Input::Text(text) if !text.trim().is_empty() => Ok(()),
        Input::Messages(messages) if messages.iter().any(says_something) => Ok(()),
        _ => Err("the input is empty".into()),
    }
}

struct Reader<'a> {
    read_file: ReadFile<'a>,
    image_bytes: usize,
}

impl Reader<'_> {
    fn message(&mut self, message: Value) -> Result<Message, String> {
        let Value::Object(mut fields) = message else { return Err("a message must be a map with a `role`".into()) };
        let role = text_of(take(&mut fields, "role")).to_lowercase();
        let calls = take(&mut fields, "tool_calls");
        if !fields.contains_key("content") && calls.is_null() {
            return Err("a message has no `content`".into());
        }
        let (content, images) = self.content(take(&mut fields, "content"))?;
        match role.as_str() {
            "user" => Ok(Message::User { content, images }),
            _ if !images.is_empty() => Err("only a user's message can hold an image".into()),
            "system" | "developer" => Ok(Message::System { content }),
            "assistant" => {
                let tool_calls = calls.as_array().into_iter().flatten().map(tool_call).collect::<Result<_, _>>()?;
                Ok(Message::Assistant(Reply { content, tool_calls, ..Reply::default() }))
            }
            "tool" => {
                let name = fields.remove("function").or_else(|| fields.remove("name")).map(text_of).unwrap_or_default();
                let tool_call_id = fields.remove("tool_call_id").ok_or("a tool's message needs a `tool_call_id`")?;
                let tool_call_id = text_of(tool_call_id);
                Ok(Message::Tool(ToolResult { name, tool_call_id, content, ..ToolResult::default() }))
            }
            other => Err(format!("the role `{}` is not system, user, assistant or tool", excerpt(other))),
        }
    }

    fn content(&mut self, content: Value) -> Result<(String, Vec<Image>), String> {
        let parts = match content {
            Value::Array(parts) => parts,
            part => vec![part],
        };
        let (mut text, mut images) = (String::new(), Vec::new());
        for part in parts {
            let words = match part {
                Value::Object(mut fields) => {
                    let given = [fields.remove("image"), fields.remove("image_url")];
                    let is_image = given.iter().any(Option::is_some);
                    let listed = given.into_iter().flatten().flat_map(|image| match image {
                        Value::Array(several) => several,
                        one => vec![one],
                    });
                    let found: Vec<_> = listed.filter(|image| !is_no_image(image)).collect();
                    match take(&mut fields, "text") {
                        Value::Null if is_image => {
                            for image in found {
                                images.push(self.image(&image, text.len())?);
                            }
                            continue;
                        }
                        words if found.is_empty() && !words.is_null() => words,
                        _ => return Err("each part of a message must be either {text: …} or {image: …}".into()),
                    }
                }
                Value::Null => continue,
                words => words,
            };
            if !text.is_empty() {
                text.push('\n');
            }
            text.push_str(&text_of(words));
        }
        Ok((text, images))
    }

    /// A path, a `data:` URL, OpenAI's `{url}`, or the `{bytes}` of an image column in Parquet.
    fn image(&mut self, image: &Value, at: usize) -> Result<Image, String> {
        let decode = |data: &str| BASE64_STANDARD.decode(data).map_err(|_| "an image's data is not base64".to_owned());
        let place = place_of(image);
        let bytes = match (data_of(image), place.strip_prefix("data:")) {
            (Some(data), _) => decode(data)?,
            (None, Some(url)) => decode(url.split_once(";base64,").map_or(url, |(_, data)| data))?,
            _ if place.contains("://") => return Err("an image is not fetched by URL; save it beside the eval".into()),
            _ => (self.read_file)(place, MAX_IMAGE_BYTES)?,
        };
        self.image_bytes += bytes.len();
        if self.image_bytes > MAX_INPUT_IMAGE_BYTES {
            return Err(format!("the input's images are over the limit of {} MiB", MAX_INPUT_IMAGE_BYTES >> 20));
        }
        let format = match bytes.as_slice() {
            [0x89, b'P', b'N', b'G', ..] => "png",
            [0xff, 0xd8, 0xff, ..] => "jpeg",
            [b'G', b'I', b'F', b'8', ..] => "gif",
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "webp",
            _ => return Err(format!("the image `{}` is not PNG, JPEG, GIF or WebP", excerpt(place))),
        };
        Ok(Image { media_type: format!("image/{format}"), data: BASE64_STANDARD.encode(bytes), at })
    }
}

fn place_of(image: &Value) -> &str {
    [image, &image["url"], &image["path"]].into_iter().find_map(Value::as_str).unwrap_or_default()
}

fn data_of(image: &Value) -> Option<&str> {
    image["bytes"].as_str().filter(|data| !data.is_empty())
}

/// Null, or a path in which an empty cell left no file's name, as in `charts/` and `charts/.png`.
fn is_no_image(image: &Value) -> bool {
    let is_nameless = |place: &str| {
        let name = place.rsplit('/').next().unwrap_or(place).trim().to_lowercase();
        !place.contains(':') && ["", ".", ".png", ".jpg", ".jpeg", ".gif", ".webp"].contains(&name.as_str())
    };
    let is_known = match image {
        Value::Object(fields) => ["bytes", "path", "url"].iter().any(|key| fields.contains_key(*key)),
        other => other.is_null() || other.is_string(),
    };
    is_known && data_of(image).is_none() && is_nameless(place_of(image))
}

/// Inspect has the name in `function`. OpenAI has a map there, with the name and the arguments.
fn tool_call(call: &Value) -> Result<ToolCall, String> {
    let (name, arguments) = match &call["function"] {
        Value::Object(_) => (&call["function"]["name"], &call["function"]["arguments"]),
        name => (name, &call["arguments"]),
    };
    match (call["id"].as_str(), name.as_str()) {
        (Some(id), Some(name)) if !arguments.is_null() => {
            Ok(ToolCall { id: id.into(), name: name.into(), arguments: text_of(arguments.clone()) })
        }
        _ => Err("a tool call needs an `id`, a `function` and `arguments`".into()),
    }
}

fn take(fields: &mut Map<String, Value>, key: &str) -> Value {
    fields.remove(key).unwrap_or_default()
}
