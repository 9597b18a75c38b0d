//! Why a template failed, in words for its author.

use std::error::Error as _;
use std::fmt::Display;

use evalq_core::diagnostics::{excerpt, suggest};
use evalq_core::sample::STATE_NAMES;
use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use super::tags::mentions;
use super::{Context, limits};
use crate::text::is_in_word;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct TemplateError {
    message: String,
    undefined: Option<String>,
    /// It calls something that does not exist, calls it wrongly, takes a text cell for something else, or takes too
    /// long.
    is_misuse: bool,
    /// The tag that failed reads the reply, and nothing that the eval's author supplied.
    is_at_the_reply: bool,
}

/// A mistake that is never attributed to a model's reply.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Misuse(pub String);

impl From<Misuse> for Error {
    fn from(misuse: Misuse) -> Self {
        Self::from(ErrorKind::InvalidOperation).with_source(misuse)
    }
}

/// The names whose values depend on what the model says.
const OF_THE_REPLY: [&str; 2] = ["output", "messages"];
const OF_THE_AUTHOR: [&str; 5] = ["row", "params", "input", "target", "choices"];
/// What one message has and another may lack.
const OPTIONAL_FIELDS: &str =
    "images tool_calls reasoning raw stop usage seconds name tool_call_id error flags interim monitor";

impl TemplateError {
    /// Such as `row.questoin`. Empty where the value has no name, as with the `last` of an empty list.
    pub fn undefined_name(&self) -> Option<&str> {
        self.undefined.as_deref()
    }

    /// Whether `code`, which gave this error, could work on another reply, as `messages[5]` or `output | int` could.
    /// A missing column or a misspelt name never will.
    pub fn may_be_due_to_the_reply(&self, code: &str) -> bool {
        let is_word = |name: &str| !name.is_empty() && name.chars().all(is_in_word);
        let is_certain = |name: &str| match (name.split_once(['.', '[']), name.split_once('.')) {
            (Some(("row" | "params", _)), _) => !mentions(name, &OF_THE_REPLY),
            (Some(("output" | "messages", _)), Some((_, field))) => {
                is_word(field) && !OPTIONAL_FIELDS.split(' ').any(|known| known == field)
            }
            _ => is_word(name) && !code.contains(&format!("set {name}")),
        };
        mentions(code, &OF_THE_REPLY) && !self.is_misuse && !self.undefined_name().is_some_and(is_certain)
    }

    /// Whether nothing but the reply can be at fault.
    pub fn is_due_to_the_reply(&self, code: &str) -> bool {
        self.is_at_the_reply && self.may_be_due_to_the_reply(code)
    }

    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), undefined: None, is_misuse: false, is_at_the_reply: false }
    }

    fn misuse(message: impl Display) -> Self {
        Self { is_misuse: true, ..Self::new(message) }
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
        let reads_only_the_reply = |tag: &str| mentions(tag, &OF_THE_REPLY) && !mentions(tag, &OF_THE_AUTHOR);
        Self { is_at_the_reply: failing_tag(error).is_some_and(reads_only_the_reply), ..Self::explain(error, context) }
    }

    fn explain(error: &Error, context: &Context) -> Self {
        if let Some(misuse) = error.source().and_then(|cause| cause.downcast_ref::<Misuse>()) {
            return Self::misuse(misuse);
        }
        let name = error.detail().and_then(|detail| detail.split_once("` is undefined")?.0.rsplit('`').next());
        match (name, error.kind()) {
            (Some(name), _) => {
                let hint = hint(name, &context.names).unwrap_or_default();
                Self { undefined: Some(name.into()), ..Self::new(format!("`{}` is undefined{hint}", excerpt(name))) }
            }
            (None, ErrorKind::UndefinedError) => {
                Self { undefined: Some(String::new()), ..Self::new("a value in the template is undefined") }
            }
            (None, ErrorKind::OutOfFuel) => Self::new(limits::EXCEEDED),
            (None, ErrorKind::UnknownFunction) => {
                Self::misuse(format!("{}; Jinja has filters instead, as in `x | length`", describe(error)))
            }
            (None, ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::UnknownMethod)
            | (None, ErrorKind::TooManyArguments | ErrorKind::MissingArgument) => Self::misuse(describe(error)),
            (None, _) => Self::new(describe(error)),
        }
    }
}

/// All of an expression, or the `{{ … }}` or `{% … %}` of a template.
fn failing_tag(error: &Error) -> Option<&str> {
    let (source, at) = (error.template_source()?, error.range()?.start);
    let (before, after) = source.split_at_checked(at)?;
    let start = ["{{", "{%"].iter().filter_map(|opening| before.rfind(opening)).max().unwrap_or(0);
    let end = ["}}", "%}"].iter().filter_map(|closing| after.find(closing)).min().unwrap_or(after.len());
    source.get(start..at + end)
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
    let within = |holder| {
        let mut keys = parent.get_attr(holder).ok()?.try_iter().ok()?;
        keys.any(|key| key.as_str().is_some_and(|key| key.eq_ignore_ascii_case(name))).then_some(holder)
    };
    if let Some(holder) = ["row", "params"].into_iter().find_map(within).filter(|_| missing == name) {
        return Some(format!("; did you mean `{holder}.{}`?", excerpt(name)));
    }
    let keys: Vec<_> = (parent.kind() == ValueKind::Map).then(|| parent.try_iter().ok())??.collect();
    let keys = keys.iter().filter_map(Value::as_str);
    if STATE_NAMES.contains(&name) {
        let known = Vec::from_iter(keys).join("`, `");
        return Some(format!(" at this key, which is settled before any trial starts and can read only `{known}`"));
    }
    Some(suggest(missing, keys))
}
