//! Chat Completions chunks, put back together. Servers differ most in how they tell one tool call from the next.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::json::{Object, append, content_reasoning, content_text, is_blank, items_mut, size, take, text, update};
use crate::providers::provider::Assembler;

#[derive(Default)]
pub struct Chunks {
    /// `id`, `model`, `usage` and the like.
    head: Object,
    choice: Object,
    message: Option<Object>,
    calls: Vec<Call>,
    /// The latest call with each `index`, or with each id where there is no index.
    places: HashMap<String, usize>,
    /// OpenRouter's `reasoning_details`.
    thoughts: Vec<Object>,
    /// Mistral's reasoning, which comes as parts of the content.
    thinking: String,
    done: bool,
}

#[derive(Default)]
struct Call {
    id: String,
    name: String,
    arguments: String,
    /// Such as Gemini's thought signature.
    extra: Object,
}

impl Assembler for Chunks {
    fn push(&mut self, mut chunk: Object) {
        let mut choices = take(&mut chunk, "choices");
        update(&mut self.head, chunk.into());
        for choice in items_mut(Some(&mut choices)).filter_map(Value::as_object_mut) {
            if take(choice, "index").as_u64().unwrap_or(0) == 0 {
                if let Value::Object(delta) = take(choice, "delta") {
                    self.push_delta(delta);
                }
                for field in ["logprobs", "token_ids"] {
                    append(&mut self.choice, field, take(choice, field));
                }
                self.choice.extend(std::mem::take(choice).into_iter().filter(|(_, value)| !is_blank(value)));
            }
        }
    }

    fn done(&mut self) {
        self.done = true;
    }

    fn size(&self) -> usize {
        let objects = [&self.head, &self.choice].into_iter().chain(&self.message).chain(&self.thoughts);
        let call = |call: &Call| size_of::<Call>() + call.name.len() + call.arguments.len() + size(call.extra.values());
        size(objects.flat_map(Object::values)) + self.calls.iter().map(call).sum::<usize>() + self.thinking.len()
    }

    fn is_closed(&self) -> bool {
        self.done
    }

    fn is_whole(&self) -> bool {
        self.done || self.choice.contains_key("finish_reason")
    }

    fn finish(self: Box<Self>) -> Value {
        let Self { mut head, mut choice, message, calls, thoughts, thinking, .. } = *self;
        if let Some(mut message) = message {
            message.insert("role".into(), "assistant".into());
            message.entry("content").or_insert(Value::Null);
            if !thinking.is_empty() {
                let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": thinking}]});
                let said = take(&mut message, "content");
                let said = (!is_blank(&said)).then(|| json!({"type": "text", "text": said}));
                message.insert("content".into(), [thinking].into_iter().chain(said).collect());
            }
            if !calls.is_empty() {
                message.insert("tool_calls".into(), calls.into_iter().map(Call::finish).collect());
            }
            if !thoughts.is_empty() {
                message.insert("reasoning_details".into(), thoughts.into());
            }
            choice.insert("message".into(), message.into());
        }
        let choices = (!choice.is_empty()).then(|| {
            choice.insert("index".into(), 0.into());
            choice
        });
        head.insert("object".into(), "chat.completion".into());
        head.insert("choices".into(), choices.into_iter().collect());
        head.into()
    }
}

impl Chunks {
    fn push_delta(&mut self, delta: Object) {
        self.message.get_or_insert_default();
        for (name, fragment) in delta {
            match (name.as_str(), fragment) {
                ("role", _) | (_, Value::Null) => {}
                ("tool_calls", Value::Array(calls)) => calls.into_iter().for_each(|call| self.push_call(call)),
                ("reasoning_details", Value::Array(thoughts)) => {
                    thoughts.into_iter().for_each(|thought| self.push_thought(thought));
                }
                ("content", parts @ Value::Array(_)) => {
                    self.thinking.extend(content_reasoning(&parts));
                    append(self.message.get_or_insert_default(), &name, content_text(&parts).into());
                }
                (_, fragment) => append(self.message.get_or_insert_default(), &name, fragment),
            }
        }
    }

    fn push_call(&mut self, fragment: Value) {
        let Value::Object(mut extra) = fragment else { return };
        let [index, id, function, _] = ["index", "id", "function", "type"].map(|field| take(&mut extra, field));
        let (id, name) = (text(&id), text(&function["name"]));
        let arguments = match &function["arguments"] {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            parsed => parsed.to_string(),
        };

        let key = index.as_u64().map(|index| format!("#{index}")).or((!id.is_empty()).then(|| id.to_owned()));
        let place = match &key {
            Some(key) => self.places.get(key).copied(),
            None => self.calls.len().checked_sub(1).filter(|_| name.is_empty()),
        };
        let place =
            place.filter(|place| !self.calls[*place].is_followed_by(id, name, &arguments)).unwrap_or_else(|| {
                self.calls.push(Call::default());
                self.calls.len() - 1
            });
        self.places.extend(key.map(|key| (key, place)));

        let call = &mut self.calls[place];
        if call.id.is_empty() {
            call.id = id.into();
        }
        if call.name != name {
            call.name.push_str(name);
        }
        call.arguments.push_str(&arguments);
        update(&mut call.extra, extra.into());
    }

    /// The text of one thought comes in pieces, and its signature holds only for the whole.
    fn push_thought(&mut self, fragment: Value) {
        let Value::Object(mut fragment) = fragment else { return };
        let continues = |last: &&mut Object| {
            ["type", "index"].iter().all(|field| last.get(*field) == fragment.get(*field)) && !last.contains_key("data")
        };
        let Some(last) = self.thoughts.last_mut().filter(continues) else {
            return self.thoughts.push(fragment);
        };
        for field in ["text", "summary"] {
            if let Some(more) = fragment.shift_remove(field) {
                append(last, field, more);
            }
        }
        last.extend(fragment.into_iter().filter(|(_, value)| !is_blank(value)));
    }
}

impl Call {
    /// Whether a fragment with this call's index starts another call: some servers number every call 0.
    fn is_followed_by(&self, id: &str, name: &str, arguments: &str) -> bool {
        let has_other_id = !id.is_empty() && !self.id.is_empty() && id != self.id;
        let starts_over = || {
            (name != self.name || arguments.starts_with('{'))
                && self.arguments.ends_with('}')
                && serde_json::from_str::<IgnoredAny>(&self.arguments).is_ok()
        };
        !name.is_empty() && (has_other_id || starts_over())
    }

    fn finish(self) -> Value {
        let mut call = self.extra;
        call.insert("id".into(), self.id.into());
        call.insert("type".into(), "function".into());
        call.insert("function".into(), json!({"name": self.name, "arguments": self.arguments}));
        call.retain(|_, value| !value.is_null());
        call.into()
    }
}
