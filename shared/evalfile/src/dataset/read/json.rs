//! Finds the rows of a JSON Lines or JSON file, one at a time, with the line on which each starts.

use std::io::{self, BufRead, Cursor};

use indexmap::IndexMap;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Lines, Numbered, Rows, only, text_of, too_long, unreadable};
use crate::dataset::columns::Columns;
use crate::dataset::row::Row;
use crate::limits::MAX_ROW_BYTES;

pub(super) fn lines(mut text: impl BufRead + 'static, columns: &Columns) -> io::Result<Rows> {
    let start = text.fill_buf()?.trim_ascii_start();
    if [&b"["[..], b"{\n", b"{\r"].iter().any(|indented| start.starts_with(indented)) {
        return Ok(values(text, columns));
    }
    let lines = Lines::new(text, MAX_ROW_BYTES);
    Ok(Box::new(lines.filter(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim().is_empty())).map(parse)))
}

/// A list of objects, objects one after another, or one object that wraps the list.
pub(super) fn values(text: impl BufRead + 'static, columns: &Columns) -> Rows {
    let mut objects = Objects::new(text, 1);
    let first = objects.next();
    let in_list = objects.in_list;
    let mut rest = objects.peekable();
    if let Some((line, Ok(text))) = &first
        && !in_list
        && rest.peek().is_none()
    {
        if let Some(list) = wrapped_list(text, columns) {
            let offset = list.as_ptr().addr() - text.as_ptr().addr();
            let line = line + text[..offset].matches('\n').count();
            return Box::new(Objects::new(Cursor::new(list.to_owned()), line).map(parse));
        } else if holds_columns(text) {
            let advice = r#"save a list of rows, as pandas does with `orient="records"`, or put a single row in `[ ]`"#;
            return only(*line, format!("this object seems to hold whole columns; {advice}"));
        }
    }
    Box::new(first.into_iter().chain(rest).map(parse))
}

/// The only list of objects in an object that has none of the eval's columns, as in `{"examples": [{…}, {…}]}`.
fn wrapped_list<'a>(text: &'a str, columns: &Columns) -> Option<&'a str> {
    let fields: IndexMap<String, &RawValue> = serde_json::from_str(text).ok()?;
    let holds_objects = |value: &&str| value.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
    let mut lists = fields.values().map(|value| value.get()).filter(holds_objects);
    lists.next().filter(|_| lists.next().is_none() && columns.count_among(fields.keys()) == 0)
}

/// As in `{"q": ["a", "b"], …}` or `{"q": {"0": "a", "1": "b"}, …}`, which would pass for one row.
fn holds_columns(text: &str) -> bool {
    let length = |column: &Value| match column {
        Value::Array(cells) if !cells.iter().any(Value::is_object) => cells.len(),
        Value::Object(cells) if cells.contains_key("0") => cells.len(),
        _ => 0,
    };
    let fields: Map<String, Value> = serde_json::from_str(text).unwrap_or_default();
    let first = fields.values().next().map_or(0, length);
    fields.len() > 1 && first > 1 && fields.values().all(|column| length(column) == first)
}

fn parse((line, text): Numbered<String>) -> Numbered<Row> {
    match text.as_deref().map(Row::parse) {
        Ok(Ok(row)) => (line, Ok(row)),
        Ok(Err(error)) => (line + error.lines_in, Err(error.message)),
        Err(problem) => (line, Err(problem.clone())),
    }
}

/// Cuts out each outermost object by matching its brackets. Parsing it is left to `Row`.
struct Objects<R> {
    reader: R,
    line: usize,
    started: bool,
    in_list: bool,
    ended: bool,
}

impl<R: BufRead> Objects<R> {
    fn new(reader: R, line: usize) -> Self {
        Self { reader, line, started: false, in_list: false, ended: false }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>, String> {
        loop {
            match self.reader.fill_buf().map_err(unreadable)?.first() {
                Some(byte) if byte.is_ascii_whitespace() => self.line += usize::from(*byte == b'\n'),
                other => return Ok(other.copied()),
            }
            self.reader.consume(1);
        }
    }

    fn accept(&mut self, byte: u8) -> Result<bool, String> {
        let found = self.peek()? == Some(byte);
        self.reader.consume(usize::from(found));
        Ok(found)
    }

    /// Moves to the next object's opening brace, if there is one.
    fn advance(&mut self) -> Result<bool, String> {
        if std::mem::replace(&mut self.started, true) {
            self.accept(b',')?;
        } else {
            self.in_list = self.accept(b'[')?;
        }
        let closed = self.in_list && self.accept(b']')?;
        match self.peek()? {
            Some(_) if closed => Err("there is more text after the list of rows".into()),
            Some(b'{') => Ok(true),
            Some(b'/' | b'#') => Err("JSON has no comments; remove this one".into()),
            Some(_) => Err("expected a row, which is a JSON object in braces".into()),
            None if self.in_list && !closed => Err("the file ends before the list of rows is closed".into()),
            None => Ok(false),
        }
    }

    fn object(&mut self) -> Result<String, String> {
        let (mut text, mut depth, mut in_string, mut escaped) = (Vec::new(), 0_usize, false, false);
        loop {
            let buffer = self.reader.fill_buf().map_err(unreadable)?;
            if buffer.is_empty() {
                return Err("the row that starts here is never closed; a quote or a bracket is missing".into());
            }
            let end = buffer.iter().position(|byte| {
                match byte {
                    b'\n' => self.line += 1,
                    _ if escaped => escaped = false,
                    b'\\' => escaped = in_string,
                    b'"' => in_string = !in_string,
                    b'{' | b'[' if !in_string => depth += 1,
                    b'}' | b']' if !in_string => depth -= 1,
                    _ => {}
                }
                depth == 0
            });
            let length = end.map_or(buffer.len(), |end| end + 1);
            text.extend_from_slice(&buffer[..length]);
            self.reader.consume(length);
            if text.len() > MAX_ROW_BYTES {
                return Err(too_long(MAX_ROW_BYTES));
            }
            if end.is_some() {
                return text_of(text);
            }
        }
    }
}

impl<R: BufRead> Iterator for Objects<R> {
    type Item = Numbered<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let found = self.advance();
        let line = self.line;
        let text = found.and_then(|found| found.then(|| self.object()).transpose()).transpose();
        self.ended = !matches!(text, Some(Ok(_)));
        Some((line, text?))
    }
}
