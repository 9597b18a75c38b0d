//! The log of a run of an Inspect task, which is made of what Inspect itself recorded.

use std::io;

use evalq_core::inspect::{InspectResults, InspectUsage};
use evalq_core::plan::InspectTask;
use serde_json::{Map, Value, json};

pub struct InspectTaskLog<'a> {
    pub task: &'a InspectTask,
    pub results: Option<InspectResults>,
}

pub fn add_usage(total: &mut InspectUsage, more: &InspectUsage) {
    for (holder, users) in more {
        for (user, amounts) in users {
            let sums = total.entry(holder.clone()).or_default().entry(user.clone()).or_default();
            amounts.iter().for_each(|(kind, amount)| *sums.entry(kind.clone()).or_default() += amount);
        }
    }
}

impl InspectTaskLog<'_> {
    /// `usual` is the header that any other run would get. Its results stand in until the task's metrics are computed.
    pub(super) fn header(&self, mut usual: Value, usage: &InspectUsage) -> io::Result<String> {
        let mut own: Value = serde_json::from_str(&self.task.header)?;
        let fields = own["eval"].as_object_mut().ok_or_else(|| io::Error::other("the task has no header"))?;
        for key in ["eval_id", "run_id", "task_id", "created"] {
            fields.insert(key.into(), usual["eval"][key].take());
        }
        for (holder, key) in [("dataset", "sample_ids"), ("packages", "evalq")] {
            let holder_fields = fields.get_mut(holder).and_then(Value::as_object_mut);
            holder_fields.map(|fields| fields.insert(key.into(), usual["eval"][holder][key].take()));
        }
        (usual["eval"], usual["plan"]) = (own["eval"].take(), own["plan"].take());
        for (holder, users) in usage {
            let amounts = |amounts: &indexmap::IndexMap<String, f64>| -> Map<_, _> {
                let number =
                    |kind: &str, amount: f64| if kind.contains("cost") { json!(amount) } else { json!(amount as u64) };
                amounts.iter().map(|(kind, amount)| (kind.clone(), number(kind, *amount))).collect()
            };
            usual["stats"][holder] = users.iter().map(|(user, all)| (user.clone(), amounts(all))).collect();
        }
        let Some(InspectResults { results, .. }) = &self.results else { return Ok(usual.to_string()) };
        usual.as_object_mut().map(|fields| fields.shift_remove("results"));
        Ok(format!(r#"{{"results":{results},{}"#, &usual.to_string()[1..]))
    }
}
