//! JSON. serde_json gives no places and stops at the first `NaN`, so it reads only the strings and numbers here.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::{Entry, Kind, Node, Unreadable, check_nesting};

pub(super) fn read(text: &str) -> Result<Node<'_>, Unreadable> {
    let mut reader = Reader { text, at: 0 };
    let root = reader.node(1)?;
    if reader.rest().is_empty() { Ok(root) } else { Err(reader.expected("the end of the file")) }
}

struct Reader<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Reader<'a> {
    /// Moves past white space.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_ascii_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    fn take(&mut self, mark: char) -> bool {
        let found = self.rest().starts_with(mark);
        self.at += usize::from(found);
        found
    }

    fn expected(&self, what: &str) -> Unreadable {
        let hint = match self.text[self.at..].chars().next() {
            None => ", but the file ends",
            Some('/' | '#') => " (JSON has no comments)",
            Some('\'') => " (JSON has only double quotes)",
            Some(']' | '}') if self.text[..self.at].trim_end().ends_with(',') => " (remove the last comma)",
            Some(_) => "",
        };
        Unreadable::new(self.at, format!("not valid JSON: expected {what}{hint}"))
    }

    fn node(&mut self, depth: usize) -> Result<Node<'a>, Unreadable> {
        let (rest, at) = (self.rest(), self.at);
        let kind = match rest.chars().next() {
            Some('{') => Kind::map(self.parts('}', depth, Self::entry)?),
            Some('[') => Kind::list(self.parts(']', depth, Self::node)?),
            Some('"') => Kind::Text(self.string()?),
            _ => self.word()?,
        };
        Ok(Node { at, kind })
    }

    fn parts<T>(
        &mut self,
        close: char,
        depth: usize,
        part: fn(&mut Self, usize) -> Result<T, Unreadable>,
    ) -> Result<Vec<T>, Unreadable> {
        check_nesting(depth, self.at)?;
        self.at += 1;
        let mut parts = Vec::new();
        while !self.take(close) {
            if !parts.is_empty() && !self.take(',') {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
            parts.push(part(self, depth + 1)?);
        }
        Ok(parts)
    }

    fn entry(&mut self, depth: usize) -> Result<Entry<'a>, Unreadable> {
        if !self.rest().starts_with('"') {
            return Err(self.expected("a key in quotes"));
        }
        let (at, key) = (self.at, self.string()?);
        if !self.take(':') {
            return Err(self.expected("`:`"));
        }
        Ok((key, Node { at, ..self.node(depth)? }))
    }

    fn string(&mut self) -> Result<Cow<'a, str>, Unreadable> {
        #[derive(serde::Deserialize)]
        struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut texts = serde_json::Deserializer::from_str(self.rest()).into_iter();
        let Text(text) = texts.next().ok_or_else(|| self.expected("text"))?.map_err(|error| {
            let error = error.to_string();
            let cause = error.split(" at line ").next().unwrap_or_default();
            Unreadable::new(self.at, format!("not valid JSON: {cause}, in the text that starts here"))
        })?;
        self.at += texts.byte_offset();
        Ok(text)
    }

    fn word(&mut self) -> Result<Kind<'a>, Unreadable> {
        let mut words = self.rest().split(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c));
        let word = words.next().unwrap_or_default();
        let kind = match word {
            "null" => Kind::Null,
            "true" | "false" => Kind::Bool(word.into()),
            // Python writes these.
            "NaN" | "Infinity" | "-Infinity" => Kind::Number(word.into()),
            _ if serde_json::from_str::<&RawValue>(word).is_ok() => Kind::Number(word.into()),
            _ => return Err(self.expected("a value")),
        };
        self.at += word.len();
        Ok(kind)
    }
}
