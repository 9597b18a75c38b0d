//! Reads a list or map that was saved as text: as JSON, or as Python or NumPy print it.

use evalq_core::diagnostics::excerpt;
use serde_json::{Map, Value};

use crate::limits::{MAX_ROW_DEPTH, MAX_ROW_VALUES};
use crate::text::quoted_length;

/// Numbers become text, and so keep their spelling.
pub(crate) fn parse(text: &str) -> Result<Value, String> {
    let mut parser = Parser { rest: text, values: 0 };
    let value = parser.value(0).and_then(|value| match parser.rest.trim() {
        "" => Ok(value),
        _ => Err("there is more text after its end"),
    });
    value.map_err(|cause| format!("`{}` is not a list as JSON, Python or NumPy write one: {cause}", excerpt(text)))
}

/// Whether the text opens as a list, tuple or map of quoted texts does, even if it goes wrong later.
pub(crate) fn opens_with_text(text: &str) -> bool {
    let inside = text.trim_start().trim_start_matches("array").trim_start_matches(['[', '(', '{', ' ', '\n']);
    text.trim_start().trim_start_matches("array").starts_with(['[', '(', '{'])
        && ["'", "\"", "u'", "np.str_("].iter().any(|quote| inside.starts_with(quote))
}

/// The `fromlist` filter. Text that does not open as a list is a list of that one text.
pub(crate) fn list_in(text: &str) -> Result<Value, String> {
    match text.trim() {
        "" => Ok(Value::Array(Vec::new())),
        list if list.starts_with('[') || list.starts_with("array(") || opens_with_text(list) => parse(list),
        _ => Ok(Value::Array(vec![text.into()])),
    }
}

type Parsed<T> = Result<T, &'static str>;

struct Parser<'a> {
    rest: &'a str,
    values: usize,
}

impl Parser<'_> {
    fn accept(&mut self, mark: char) -> bool {
        self.rest.trim_start().strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Parsed<Value> {
        self.values += 1;
        if depth >= MAX_ROW_DEPTH || self.values > MAX_ROW_VALUES {
            return Err("it is too deep or too long");
        } else if self.accept('[') {
            return self.items(']', depth);
        } else if self.accept('(') {
            return self.items(')', depth);
        } else if self.accept('{') {
            return self.entries(depth);
        }
        let text = self.rest.trim_start();
        let is_word = |letter: char| letter.is_alphanumeric() || "_.+-".contains(letter);
        let (word, rest) = text.split_at(text.find(|letter| !is_word(letter)).unwrap_or(text.len()));
        self.rest = rest;
        match (word, rest.chars().next()) {
            ("" | "u", Some('\'' | '"')) => self.text().map(Value::String),
            ("", None) => Err("it is not closed"),
            ("...", _) => Err("`...` stands for items that were left out when it was printed"),
            (name, Some('(')) if matches!(name, "array" | "list") || name.starts_with("np.") => self.wrapped(depth),
            ("None" | "null" | "nan", _) => Ok(Value::Null),
            ("True" | "False" | "true" | "false", _) => Ok(word.into()),
            // NumPy prints 1.0 as `1.`.
            _ if word.parse::<f64>().is_ok() => Ok(word.trim_end_matches('.').into()),
            _ => Err("each text in it needs quotes"),
        }
    }

    /// The inside of `array([…], dtype=object)` or `np.int64(1)`.
    fn wrapped(&mut self, depth: usize) -> Parsed<Value> {
        self.accept('(');
        let value = self.value(depth + 1)?;
        let (settings, rest) = self.rest.split_once(')').ok_or("it is not closed")?;
        self.rest = rest;
        let settings = settings.trim_start_matches([',', ' ', '\n']);
        if settings.is_empty() || settings.starts_with("dtype=") { Ok(value) } else { Err("a `)` is missing") }
    }

    /// NumPy puts only white space between items. Where commas are used too, Python would join two texts.
    fn items(&mut self, close: char, depth: usize) -> Parsed<Value> {
        let (mut items, mut with_commas) = (Vec::new(), None);
        while !self.accept(close) {
            items.push(self.value(depth + 1)?);
            let is_spaced = self.rest.starts_with(char::is_whitespace);
            if self.accept(close) {
                break;
            }
            let comma = self.accept(',');
            if self.rest.trim().is_empty() {
                return Err("it is not closed");
            } else if *with_commas.get_or_insert(comma) != comma || !(comma || is_spaced) {
                return Err("a comma is missing, or a quote inside a text is not escaped");
            }
        }
        Ok(Value::Array(items))
    }

    fn entries(&mut self, depth: usize) -> Parsed<Value> {
        let mut entries = Map::new();
        while !self.accept('}') {
            let (Value::String(key), true) = (self.value(depth + 1)?, self.accept(':')) else {
                return Err("each entry in braces needs a key and a colon");
            };
            if entries.insert(key, self.value(depth + 1)?).is_some() {
                return Err("a key is given twice");
            } else if !self.accept(',') && !self.rest.trim_start().starts_with('}') {
                return Err("a comma or a `}` is missing");
            }
        }
        Ok(Value::Object(entries))
    }

    fn text(&mut self) -> Parsed<String> {
        let (quoted, rest) = self.rest.split_at(quoted_length(self.rest).ok_or("a quote is not closed")?);
        self.rest = rest;
        let text = serde_json::from_str(quoted).ok().or_else(|| unescaped(&quoted[1..quoted.len() - 1]));
        text.ok_or("a backslash in a text must be doubled")
    }
}

/// Only the escapes that Python prints, so that `\frac` does not begin with a form feed.
fn unescaped(mut text: &str) -> Option<String> {
    let mut plain = String::new();
    while let Some((before, after)) = text.split_once('\\') {
        let coded = |digits: usize| char::from_u32(u32::from_str_radix(after.get(1..=digits)?, 16).ok()?);
        let (letter, digits) = match after.chars().next()? {
            'n' => ('\n', 0),
            'r' => ('\r', 0),
            't' => ('\t', 0),
            'x' => (coded(2)?, 2),
            'u' => (coded(4)?, 4),
            'U' => (coded(8)?, 8),
            same @ ('\\' | '\'' | '"') => (same, 0),
            _ => return None,
        };
        plain.push_str(before);
        plain.push(letter);
        text = &after[1 + digits..];
    }
    Some(plain + text)
}
