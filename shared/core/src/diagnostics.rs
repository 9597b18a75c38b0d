//! What is wrong with a user's input, and where.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Diagnostic {
    pub file: Option<String>,
    /// Counted from 1.
    pub line: Option<usize>,
    /// Counted from 1, in characters.
    pub column: Option<usize>,
    /// Such as `tools.bash.watch[0]`.
    pub key: Option<String>,
    pub message: String,
    /// Whether a service failed or refused, and the input itself may be fine.
    #[serde(skip)]
    pub is_service_error: bool,
}

impl Diagnostic {
    /// A diagnostic with no place.
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), ..Self::default() }
    }

    /// A diagnostic of a file as a whole.
    pub fn in_file(file: impl Display, message: impl Display) -> Self {
        Self { file: Some(file.to_string()), ..Self::new(message) }
    }
}

impl Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = self.line.iter().chain(&self.column).map(usize::to_string);
        let place = self.file.iter().cloned().chain(numbers).collect::<Vec<_>>().join(":");
        if !place.is_empty() {
            write!(f, "{place}: ")?;
        }
        if let Some(key) = &self.key {
            write!(f, "{key}: ")?;
        }
        f.write_str(&self.message)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub fn one(message: impl Display) -> Self {
        Diagnostic::new(message).into()
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Diagnostics {}

/// How much of a user's text a message repeats.
const QUOTED_CHARS: usize = 80;

/// A user's text, made short and safe for one line of a message.
pub fn excerpt(text: &str) -> String {
    let printable = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
    let cut = text.chars().nth(QUOTED_CHARS).map(|_| "…".to_owned());
    text.chars().take(QUOTED_CHARS).map(printable).chain(cut).collect()
}

/// The known name that `typed` most likely stands for, if any is close.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = excerpt(typed).to_lowercase();
    let distance = |name: &'a str| {
        let lower = excerpt(name).to_lowercase();
        let edits = strsim::osa_distance(&typed, &lower);
        let is_part = typed.len().min(lower.len()) >= 3 && (typed.contains(&lower) || lower.contains(&typed));
        (edits <= typed.len().max(lower.len()) / 3 || is_part).then_some((edits, name))
    };
    known.into_iter().filter_map(distance).min_by_key(|(edits, _)| *edits).map(|(_, name)| name)
}

/// The end of a message about an unknown name: the nearest known one, or else what there is to choose from.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 40;
    let known: Vec<_> = known.into_iter().collect();
    if let Some(name) = nearest(typed, known.iter().copied()) {
        return format!("; did you mean `{}`?", excerpt(name));
    }
    let names: Vec<_> = known.iter().take(LISTED).map(|name| format!("`{}`", excerpt(name))).collect();
    let rest = if known.len() > LISTED { ", …" } else { "" };
    if names.is_empty() { String::new() } else { format!("; choose from {}{rest}", names.join(", ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diagnostic_prints_the_parts_that_it_has() {
        let placed = Diagnostic {
            line: Some(3),
            column: Some(7),
            key: Some("a.b".into()),
            ..Diagnostic::in_file("e.yaml", "no")
        };
        let diagnostics = Diagnostics(vec![placed, Diagnostic::in_file("e.yaml", "no"), Diagnostic::new("no")]);
        assert_eq!(diagnostics.to_string(), "e.yaml:3:7: a.b: no\ne.yaml: no\nno");
    }

    #[test]
    fn only_a_close_name_is_suggested() {
        let known = ["model", "scorers", "timeout", "in"];
        for (typed, meant) in [("modle", "model"), ("Scorer", "scorers"), ("timeout_sec", "timeout")] {
            assert_eq!(nearest(typed, known), Some(meant));
        }
        assert_eq!(suggest("string", known), "; choose from `model`, `scorers`, `timeout`, `in`");
    }

    #[test]
    fn an_excerpt_is_one_short_line() {
        assert_eq!(excerpt("a\n\u{1b}é"), "a\\n\\u{1b}é");
        assert_eq!(excerpt(&"é".repeat(500)).chars().count(), QUOTED_CHARS + 1);
    }
}
