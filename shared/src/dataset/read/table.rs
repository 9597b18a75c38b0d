//! Finds the separator and the header of a CSV or TSV file, and makes a row of each record below it.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::BufRead;

use serde_json::{Map, Value};

use super::cells::Records;
use super::{Lines, Numbered, Rows, only};
use crate::dataset::MAX_ROW_BYTES;
use crate::dataset::columns::Columns;
use crate::dataset::row::Row;

/// The header must be within these.
const HEAD_LINES: usize = 100;
const HEAD_BYTES: usize = 1 << 20;

struct Header {
    line: usize,
    separator: char,
    spaced: bool,
    /// Up to the last column that has a name.
    names: Vec<String>,
}

pub(super) fn rows(text: impl BufRead + 'static, usual_separator: char, columns: &Columns) -> Rows {
    let mut lines = Lines::new(text, MAX_ROW_BYTES);
    let (mut head, mut bytes) = (Vec::new(), 0);
    while head.len() < HEAD_LINES
        && bytes < HEAD_BYTES
        && let Some(line) = lines.next()
    {
        bytes += line.1.as_ref().map_or(0, String::len);
        head.push(line);
    }
    let separators = match head.first().and_then(|(_, line)| stated_separator(line.as_ref().ok()?)) {
        Some(stated) => {
            head.drain(..1);
            vec![stated]
        }
        None => vec![usual_separator, ',', ';', '\t', '|'],
    };
    let header = find_header(&head, &separators, columns);
    // A line that is not text may be the real header, so nothing below it can be trusted to be.
    let above = head.iter().take_while(|(line, _)| header.as_ref().is_none_or(|header| *line < header.line));
    if let Some((line, Err(problem))) = above.clone().find(|(_, text)| text.is_err()) {
        return only(*line, problem.clone());
    }
    let skipped = above.count();
    let Some(header) = header else {
        let broken = Records { lines: head.into_iter(), separator: separators[0], spaced: false };
        return Box::new(broken.filter_map(|(line, cells)| Some((line, Err(cells.err()?)))));
    };
    if let Err(problem) = header.check() {
        return only(header.line, problem);
    }
    let lines = head.into_iter().skip(skipped).chain(lines);
    let records = Records { lines, separator: header.separator, spaced: header.spaced };
    let filled = records.skip(1).filter(|(_, cells)| !cells.as_ref().is_ok_and(|cells| cells.iter().all(is_blank)));
    Box::new(filled.map(move |(line, cells)| (line, cells.and_then(|cells| header.row(cells)))))
}

/// Excel's `sep=;`.
fn stated_separator(line: &str) -> Option<char> {
    let line = line.trim_matches(['"', ' ']).to_ascii_lowercase();
    let mut stated = line.strip_prefix("sep=")?.chars();
    stated.next().filter(|separator| stated.all(|padding| padding == *separator))
}

/// The header is the record that names most of the columns that the eval reads. Failing that, it is the first with
/// several cells.
fn find_header(head: &[Numbered<String>], separators: &[char], columns: &Columns) -> Option<Header> {
    let candidates = separators.iter().flat_map(|&separator| {
        Records { lines: head.iter().cloned(), separator, spaced: false }.filter_map(move |(line, cells)| {
            let cells = cells.ok()?;
            let spaced = cells.iter().skip(1).all(|cell| cell.starts_with(' '));
            let mut names: Vec<String> = cells.iter().map(|name| name.trim().to_owned()).collect();
            names.truncate(names.iter().rposition(|name| !name.is_empty())? + 1);
            Some(Header { line, separator, spaced, names })
        })
    });
    candidates.min_by_key(|header| {
        let known = columns.count_among(header.names.iter());
        let several = header.names.iter().filter(|name| !name.is_empty()).nth(1).is_some();
        (Reverse(known), Reverse(several), header.line, Reverse(header.names.len()))
    })
}

fn is_blank(cell: impl AsRef<str>) -> bool {
    cell.as_ref().trim().is_empty()
}

impl Header {
    fn check(&self) -> Result<(), String> {
        if self.names.iter().any(|name| name.contains('\0')) {
            return Err("this is not UTF-8 text; save the file as UTF-8".into());
        }
        let mut seen = HashSet::new();
        match self.names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            Some(name) => Err(format!("the header has the column `{name}` twice")),
            None => Ok(()),
        }
    }

    fn row(&self, cells: Vec<String>) -> Result<Row, String> {
        let width = self.names.len();
        if cells.len() < width || !cells[width..].iter().all(is_blank) {
            let hint = if cells.len() < width { "" } else { "; put quotes around a cell that holds the separator" };
            return Err(format!(
                "the row has {} cell{} and the header on line {} has {width}, separated by {:?}{hint}",
                cells.len(),
                if cells.len() == 1 { "" } else { "s" },
                self.line,
                self.separator,
            ));
        }
        if width > 1 && self.names.iter().zip(&cells).all(|(name, cell)| name == cell.trim()) {
            return Err(format!("the row repeats the header on line {}", self.line));
        }
        let named = self.names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        Ok(Row::from(named.map(|(name, cell)| (name.clone(), Value::String(cell))).collect::<Map<_, _>>()))
    }
}
