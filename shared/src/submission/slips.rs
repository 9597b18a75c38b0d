//! Notes on what is allowed in an eval, but is more often a slip that changes its scores.

use serde_json::Value;

use crate::dataset::mentions;
use crate::faults::excerpt;
use crate::spec::Eval;

const STATE_NAMES: [&str; 7] = ["row", "params", "sample_id", "input", "target", "output", "messages"];

/// Commands that were written as if they were templates.
pub(super) fn templates_in_commands(eval: &Eval) -> Vec<String> {
    fn visit(path: &str, value: &Value, notes: &mut Vec<String>) {
        for (key, value) in value.as_object().into_iter().flatten() {
            let path = format!("{path}{key}");
            let command = value.as_str().filter(|_| ["run", "setup", "install"].contains(&key.as_str()));
            let mut tags = command.into_iter().flat_map(|command| command.split("{{").skip(1));
            if let Some(tag) =
                tags.find_map(|rest| Some(rest.split_once("}}")?.0).filter(|tag| mentions(tag, &STATE_NAMES)))
            {
                notes.push(format!(
                    "`{}` is never a template, so the shell gets `{{{{{}}}}}` as it stands; pass data in `env`, \
                     `stdin` or `files`",
                    excerpt(&path),
                    excerpt(tag)
                ));
            }
            visit(&format!("{path}."), value, notes);
        }
    }
    let mut notes = Vec::new();
    let parts =
        serde_json::json!({"sandbox": eval.sandbox, "tools": eval.tools, "agent": eval.agent, "scorers": eval.scorers});
    visit("", &parts, &mut notes);
    notes
}
