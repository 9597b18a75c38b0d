//! Messages events, put back together.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::input;
use crate::json::{Object, append, parse_json, size, take, text, update};
use crate::providers::provider::Assembler;

#[derive(Default)]
pub struct Events {
    message: Object,
    usage: Object,
    blocks: BTreeMap<u64, Object>,
    stopped: bool,
}

impl Assembler for Events {
    fn push(&mut self, mut event: Object) {
        let index = take(&mut event, "index").as_u64();
        let last = self.blocks.keys().next_back().copied();
        match text(&take(&mut event, "type")) {
            "message_start" => {
                update(&mut self.message, take(&mut event, "message"));
                update(&mut self.usage, take(&mut self.message, "usage"));
            }
            "content_block_start" => {
                let index = index.unwrap_or(last.map_or(0, |last| last.saturating_add(1)));
                update(self.blocks.entry(index).or_default(), take(&mut event, "content_block"));
            }
            "content_block_delta" => {
                let block = self.blocks.entry(index.or(last).unwrap_or(0)).or_default();
                let Value::Object(delta) = take(&mut event, "delta") else { return };
                for (field, fragment) in delta {
                    match field.as_str() {
                        "type" => {}
                        "citation" => append(block, "citations", json!([fragment])),
                        field => append(block, field, fragment),
                    }
                }
            }
            "message_delta" => {
                update(&mut self.message, take(&mut event, "delta"));
                // These counts are totals so far, not additions.
                update(&mut self.usage, take(&mut event, "usage"));
            }
            "message_stop" => self.stopped = true,
            _ => {}
        }
    }

    fn parse(&self, body: &[u8]) -> serde_json::Result<Value> {
        input::read_response(body)
    }

    fn size(&self) -> usize {
        let objects = [&self.message, &self.usage].into_iter().chain(self.blocks.values());
        size(objects.flat_map(Object::values)) + self.blocks.len() * size_of::<Object>()
    }

    fn is_closed(&self) -> bool {
        self.stopped
    }

    fn finish(self: Box<Self>) -> Value {
        let Self { mut message, usage, blocks, .. } = *self;
        if !message.is_empty() {
            message.insert("content".into(), blocks.into_values().map(with_input).collect());
            message.insert("usage".into(), usage.into());
        }
        message.into()
    }
}

fn with_input(mut block: Object) -> Object {
    if let Some(Value::String(written)) = block.shift_remove("partial_json").filter(|written| *written != "") {
        // A hosted tool's input only goes back to the provider, which wants an object.
        let is_call = block.get("type").is_some_and(|kind| kind == "tool_use");
        let input = if is_call { input::exact(&written) } else { parse_json(written.as_bytes()).unwrap_or(json!({})) };
        block.insert("input".into(), input);
    }
    block
}
