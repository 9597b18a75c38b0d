//! Notes on what is allowed in an eval, but is more often a slip that changes its scores.

use std::fs::File;
use std::io::Read;

use serde_json::Value;

use super::{Submission, asset_name};
use crate::dataset::mentions;
use crate::faults::excerpt;
use crate::spec::{Eval, ScorerSpec};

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

/// Scripts whose first line keeps them from starting, which would otherwise show only once the model has been paid.
pub(super) fn unstartable_scripts(Submission { eval, assets, .. }: &Submission) -> Vec<String> {
    let scorers = eval.tasks().flat_map(|task| task.scorers.values()).filter_map(|scorer| match scorer {
        ScorerSpec::Command(command) => command.script.as_deref(),
        _ => None,
    });
    let scripts: Vec<_> =
        scorers.chain(eval.tools.values().filter_map(|tool| tool.script.as_deref())).map(asset_name).collect();
    let note = |name: &str, file| {
        let mut head = Vec::new();
        File::open(file).and_then(|file| file.take(256).read_to_end(&mut head)).ok()?;
        check_first_line(&head).err().map(|why| format!("`{}` will not start: {why}", excerpt(name)))
    };
    assets
        .iter()
        .filter(|asset| scripts.contains(&asset.name))
        .filter_map(|asset| note(&asset.name, &asset.file))
        .collect()
}

pub(super) fn check_first_line(script: &[u8]) -> Result<(), &'static str> {
    match script.split(|byte| *byte == b'\n').next().unwrap_or(script) {
        [b'#', b'!', .., b'\r'] => Err("it has Windows line endings; save it with LF"),
        [0xef, 0xbb, 0xbf, ..] => Err("it begins with a byte order mark; save it without one"),
        [b'#', b'!', ..] | [0x7f, b'E', b'L', b'F', ..] => Ok(()),
        _ => Err("its first line must name the interpreter, as in `#!/usr/bin/env python3`"),
    }
}
