//! Responses events, put back together.

use serde_json::Value;

use crate::json::{Object, count, items, set, size, take, text};
use crate::providers::provider::Assembler;

/// Deltas are passed over, since each item arrives again when it is done.
#[derive(Default)]
pub struct Events {
    items: Vec<(u64, Value)>,
    response: Option<Value>,
}

impl Assembler for Events {
    fn push(&mut self, mut event: Object) {
        match text(&take(&mut event, "type")) {
            "response.output_item.done" => {
                self.items.push((count(&take(&mut event, "output_index")), take(&mut event, "item")));
            }
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.response = Some(take(&mut event, "response"));
            }
            _ => {}
        }
    }

    fn size(&self) -> usize {
        size(self.items.iter().map(|(_, item)| item))
    }

    fn is_closed(&self) -> bool {
        self.response.is_some()
    }

    fn finish(mut self: Box<Self>) -> Value {
        let mut response = self.response.unwrap_or_default();
        // The closing event may leave the items out, or their encrypted reasoning.
        if self.items.len() >= items(&response["output"]).len().max(1) {
            self.items.sort_by_key(|(index, _)| *index);
            set(&mut response, "output", self.items.into_iter().map(|(_, item)| item).collect::<Value>());
        }
        response
    }
}
