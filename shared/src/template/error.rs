//! Why a template failed, in words for its author.

use std::fmt::Display;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use super::Context;
use crate::faults::{excerpt, suggest};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct TemplateError {
    message: String,
    undefined: Option<String>,
}

impl TemplateError {
    pub fn is_undefined(&self) -> bool {
        self.undefined.is_some()
    }

    /// Such as `row.questoin`. Empty where the value has no name, as with the `last` of an empty list.
    pub fn undefined_name(&self) -> Option<&str> {
        self.undefined.as_deref()
    }

    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), undefined: None }
    }

    pub(super) fn of_syntax(error: &Error, source: &str) -> Self {
        let line = source.lines().nth(error.line().unwrap_or(1).saturating_sub(1)).unwrap_or(source);
        let hint = match error.detail() {
            Some(detail) if detail.contains("comment") => "; `{#` opens a comment, unless it is inside `{% raw %}`",
            _ => "",
        };
        Self::new(format!("not valid Jinja: {}, in `{}`{hint}", describe(error), excerpt(line.trim())))
    }

    pub(super) fn of_render(error: &Error, context: &Context) -> Self {
        let name = error.detail().and_then(|detail| detail.split_once("` is undefined")?.0.rsplit('`').next());
        match (name, error.kind()) {
            (Some(name), _) => {
                let hint = hint(name, &context.0).unwrap_or_default();
                Self { message: format!("`{}` is undefined{hint}", excerpt(name)), undefined: Some(name.to_owned()) }
            }
            (None, ErrorKind::UndefinedError) => {
                Self { message: "a value in the template is undefined".into(), undefined: Some(String::new()) }
            }
            (None, ErrorKind::OutOfFuel) => Self::new("the template takes over 2 million steps or 128 MiB of text"),
            (None, ErrorKind::TemplateNotFound) => Self::new("a template cannot include, import or extend a file"),
            (None, _) => Self::new(describe(error)),
        }
    }
}

fn describe(error: &Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), str::to_owned)
}

/// What stands beside the missing name.
fn hint(name: &str, names: &Value) -> Option<String> {
    let mut parent = names.clone();
    let mut steps = name.split(['.', '[']).map(|step| step.trim_matches([']', '"', '\'']));
    let missing = steps.next_back()?;
    for step in steps {
        parent = parent.get_attr(step).ok()?;
    }
    let holds = |holder: &&str| {
        parent.get_attr(holder).and_then(|names| names.get_attr(missing)).is_ok_and(|value| !value.is_undefined())
    };
    if let Some(holder) = ["row", "params"].into_iter().find(holds).filter(|_| missing == name) {
        return Some(format!("; did you mean `{holder}.{}`?", excerpt(name)));
    }
    let keys: Vec<_> = (parent.kind() == ValueKind::Map).then(|| parent.try_iter().ok())??.collect();
    Some(suggest(missing, keys.iter().filter_map(Value::as_str)))
}
