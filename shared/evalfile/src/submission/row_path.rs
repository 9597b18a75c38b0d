//! What a path stands for when the row leaves a part of it empty.

use evalq_core::files::asset_name;
use serde::Serialize;
use serde_json::Value;

use crate::template::{Context, Templates};

/// Stands in for an empty cell, to show where in a path the cell is printed.
const FILLER: char = '\u{1}';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmptyPathPart {
    /// A whole step is empty, as in `data/{{ row.file }}`.
    Step,
    /// A part of a name is, as in `repo{{ row.version }}`.
    Part,
}

/// Where `path`, which `template` gave for `names`, lacks something. Such a path never stands for a folder.
pub fn gap_in(path: &str, template: &str, templates: &Templates, names: &impl Serialize) -> Option<EmptyPathPart> {
    let fixed = &template[..template.find("{{").into_iter().chain(template.find("{%")).min()?];
    let added = path.strip_prefix(fixed).unwrap_or(path);
    if (fixed.is_empty() || fixed.ends_with('/')) && added.split('/').all(is_empty) {
        return Some(EmptyPathPart::Step);
    }
    let mut names = serde_json::to_value(names).ok()?;
    if !fill(names.get_mut("row")?) {
        return None;
    }
    let filled = templates.render(template, &Context::new(&names)).ok()?;
    // They differ where the template has a value of its own for an empty cell, as in `row.repo or 'usual'`.
    let plain = |path: &str| asset_name(&path.replace(|c: char| matches!(c, FILLER | '.') || c.is_whitespace(), ""));
    if !filled.contains(FILLER) || plain(&filled) != plain(path) {
        return None;
    }
    let is_step = filled.split('/').any(|step| step.contains(FILLER) && is_empty(&step.replace(FILLER, "")));
    Some(if is_step { EmptyPathPart::Step } else { EmptyPathPart::Part })
}

fn is_empty(step: &str) -> bool {
    matches!(step.trim(), "" | ".")
}

/// Puts the filler in each empty cell, and tells whether there was one.
fn fill(value: &mut Value) -> bool {
    match value {
        Value::Array(items) => items.iter_mut().fold(false, |found, item| fill(item) | found),
        Value::Object(fields) => fields.values_mut().fold(false, |found, field| fill(field) | found),
        _ if value.is_null() || value.as_str().is_some_and(|text| text.split('/').all(is_empty)) => {
            *value = FILLER.to_string().into();
            true
        }
        _ => false,
    }
}
