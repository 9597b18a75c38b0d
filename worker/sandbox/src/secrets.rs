//! The worker's variables that a sandbox is passed. Their values are kept out of what it prints, which is stored.
//!
//! An eval gives only a variable's name, because a value that was sent with it would be stored in the database.

use std::borrow::Cow;

use evalq_guest::protocol::{Captured, Output};
use regex::bytes::{Regex, RegexBuilder};

use crate::error::SandboxError;

/// A shorter value, such as `1` or `true`, is no secret, and hiding it would garble all output.
const SHORTEST: usize = 8;
const REDACTED: &[u8] = b"[redacted]";

#[derive(Clone, Default)]
pub struct Secrets {
    spellings: Vec<String>,
    pattern: Option<Regex>,
}

impl Secrets {
    pub fn named(names: &[String]) -> Self {
        Self::of(names.iter().filter_map(|name| std::env::var(name).ok()))
    }

    fn of(values: impl Iterator<Item = String>) -> Self {
        let in_json = |value: &str| {
            let quoted = serde_json::Value::from(value).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        };
        let values = values.filter(|value| value.len() >= SHORTEST);
        let mut spellings = Vec::from_iter(values.flat_map(|value| [in_json(&value), value]));
        // One value may start with another.
        spellings.sort_by_key(|spelling| std::cmp::Reverse(spelling.len()));
        let patterns = Vec::from_iter(spellings.iter().map(|spelling| regex::escape(spelling)));
        Self { pattern: (!patterns.is_empty()).then(|| Regex::new(&patterns.join("|")).ok()).flatten(), spellings }
    }

    /// For host names, which are kept in lower case.
    pub(crate) fn in_any_case(&self) -> Self {
        let any_case = |pattern: &Regex| RegexBuilder::new(pattern.as_str()).case_insensitive(true).build().ok();
        Self { pattern: self.pattern.as_ref().and_then(any_case), ..self.clone() }
    }

    pub fn hide<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        self.pattern.as_ref().map_or(text.into(), |secret| secret.replace_all(text, REDACTED))
    }

    pub(crate) fn hide_in(&self, mut output: Output) -> Output {
        if self.pattern.is_none() {
            return output;
        }
        for stream in [&mut output.stdout, &mut output.stderr] {
            if stream.omitted == 0 {
                stream.head.append(&mut stream.tail);
            }
            (stream.head, stream.tail) = (self.hide(&stream.head).into(), self.hide(&stream.tail).into());
            if stream.omitted > 0 {
                self.omit_cut_secrets(stream);
            }
        }
        output
    }

    /// The omitted middle may begin or end inside a secret, whose rest no pattern finds.
    fn omit_cut_secrets(&self, Captured { head, tail, omitted }: &mut Captured) {
        let halves = self.spellings.iter().flat_map(|it| (1..it.len()).map(|at| it.as_bytes().split_at(at)));
        let in_head = halves.clone().map(|(start, _)| start).filter(|start| head.ends_with(start));
        let in_tail = halves.map(|(_, end)| end).filter(|end| tail.starts_with(end));
        let [in_head, in_tail] =
            [in_head.map(<[u8]>::len).max(), in_tail.map(<[u8]>::len).max()].map(|n| n.unwrap_or(0));
        head.truncate(head.len() - in_head);
        tail.drain(..in_tail);
        *omitted += (in_head + in_tail) as u64;
    }

    /// The failure of a service quotes its output.
    pub(crate) fn hide_in_error(&self, error: SandboxError) -> SandboxError {
        let text = error.to_string();
        let Cow::Owned(hidden) = self.hide(text.as_bytes()) else { return error };
        let hidden = String::from_utf8_lossy(&hidden).into();
        match error {
            SandboxError::Broken(_) => SandboxError::Broken(hidden),
            SandboxError::Refused(_) => SandboxError::Refused(hidden),
            SandboxError::Infrastructure(_) => SandboxError::infrastructure(hidden),
        }
    }
}

#[cfg(test)]
mod tests {
    use evalq_guest::protocol::Exit;

    use super::*;

    #[test]
    fn no_part_of_a_secret_is_left_where_the_output_is_cut() {
        let key = "sk-0123456789s";
        let secrets = Secrets::of([key.to_owned()].into_iter());
        for at in 1..key.len() {
            let (head, tail) = (format!("{key} = {}", &key[..at]), format!("{} = {key}", &key[at..]));
            let stdout = Captured { head: head.into(), tail: tail.into(), omitted: 1 };
            let hidden = secrets.hide_in(Output { stdout, ..Output::silent(Exit::Code(0)) }).stdout;
            let expected = Captured { head: "[redacted] = ".into(), tail: " = [redacted]".into(), omitted: 15 };
            assert_eq!(hidden, expected);
        }
    }
}
