//! No shell reads a value of `env`, so one that is written for a shell to expand is refused.

use std::collections::HashSet;

use evalq_core::diagnostics::excerpt;

use super::Checks;
use crate::spec::Eval;

impl Checks<'_> {
    pub(super) fn variables(&mut self, eval: &Eval) {
        let passed: HashSet<_> = eval.tasks().flat_map(|task| &task.sandbox.pass_env).map(String::as_str).collect();
        for (holder, env) in eval.all_uses().envs {
            for (name, value) in env {
                if let Some(message) = unexpanded(name, value, &passed) {
                    self.collector.refuse(&holder.join("env").join(name), message);
                }
            }
        }
    }
}

/// A value may also be a script or a password, so only what can be meant in no other way counts: the variable's own
/// name, `$PATH`, and a variable or `~` at the start of a path.
fn unexpanded(name: &str, value: &str, passed: &HashSet<&str>) -> Option<String> {
    let is_template = crate::template::is_template(value);
    // What is inside a tag is meant as it stands, but no folder on a PATH has such a name.
    let outside_tags = value.split("{{").map(|piece| piece.split_once("}}").map_or(piece, |(_, after)| after));
    let text = if name == "PATH" { value.to_owned() } else { Vec::from_iter(outside_tags).join("x") };
    let is_paths = name.ends_with("PATH") || !text.contains(char::is_whitespace);
    let reference = text.match_indices('$').find_map(|(at, _)| {
        let (is_braced, rest) = text[at + 1..].strip_prefix('{').map_or((false, &text[at + 1..]), |rest| (true, rest));
        let (other, after) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len()));
        let is_filled_in = is_braced && after.starts_with('}') && !is_template && passed.contains(other);
        let starts_path = (at == 0 || text[..at].ends_with(':'))
            && other.starts_with(|c: char| c.is_ascii_uppercase())
            && (after.trim_start_matches('}').starts_with('/') || matches!(other, "PATH" | "HOME" | "PWD"));
        (!is_filled_in && (other == name || (is_paths && starts_path))).then(|| format!("${other}"))
    });
    let home = || (is_paths && text.split(':').any(|path| path.starts_with("~/"))).then(|| "~".to_owned());
    let (reference, name) = (excerpt(&reference.or_else(home)?), excerpt(name));
    Some(format!(
        "`{reference}` is not expanded here; write the whole value{}, or set it in the command, as in \
         `export {name}=…; …`. A variable of the worker's needs `pass_env` and braces",
        if name == "PATH" { ", as in `/opt/bin:/usr/local/bin:/usr/bin:/bin`" } else { "" }
    ))
}
