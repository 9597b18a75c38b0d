//! Finds the separator and the header of a CSV or TSV file, and makes a row of each record below it.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::BufRead;

use serde_json::Value;

use super::cells::Records;
use super::{Lines, Numbered, Rows, only};
use crate::dataset::columns::Columns;
use crate::dataset::row::Row;
use crate::limits::MAX_ROW_BYTES;
use crate::spec::Selection;

/// The header must be within these.
const HEAD_LINES: usize = 100;
const HEAD_BYTES: usize = 1 << 20;

struct Header {
    /// 0 where the eval names the columns.
    line: usize,
    separator: char,
    spaced: bool,
    /// Up to the last column that has a name.
    names: Vec<String>,
}

pub(super) fn rows(text: impl BufRead + 'static, usual_separator: char, columns: &Columns, chosen: &Selection) -> Rows {
    let quotes = chosen.quotes;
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
    let header = match &chosen.columns {
        Some(names) => Some(given_header(&head, &separators, names, quotes)),
        None => find_header(&head, &separators, columns, quotes),
    };
    // A line that is not text may be the real header, so nothing below it can be trusted to be.
    let above = head.iter().take_while(|(line, _)| header.as_ref().is_none_or(|header| *line < header.line));
    if let Some((line, Err(problem))) = above.clone().find(|(_, text)| text.is_err()) {
        return only(*line, problem.clone());
    }
    let skipped = above.count();
    let Some(header) = header else {
        let broken = Records::new(head.into_iter(), separators[0], quotes);
        return Box::new(broken.filter_map(|(line, cells)| Some((line, Err(cells.err()?)))));
    };
    if let Err(problem) = header.check() {
        return only(header.line, problem);
    }
    let lines = head.into_iter().skip(skipped).chain(lines);
    let records =
        Records { lines, separator: header.separator, spaced: header.spaced, quotes, width: Some(header.names.len()) };
    let filled = records
        .skip(usize::from(header.line > 0))
        .filter(|(_, cells)| !cells.as_ref().is_ok_and(|cells| cells.iter().all(is_blank)));
    Box::new(filled.map(move |(line, cells)| (line, cells.and_then(|cells| header.row(cells)))))
}

/// Excel's `sep=;`.
fn stated_separator(line: &str) -> Option<char> {
    let line = line.trim_matches(['"', ' ']).to_ascii_lowercase();
    let mut stated = line.strip_prefix("sep=")?.chars();
    stated.next().filter(|separator| stated.all(|padding| padding == *separator))
}

/// The separator is the one that gives most of the first records a cell for each name.
fn given_header(head: &[Numbered<String>], separators: &[char], names: &[String], quotes: Option<bool>) -> Header {
    let fitting = |separator| {
        let records = Records::new(head.iter().cloned(), separator, quotes).filter_map(|(_, cells)| cells.ok());
        records.filter(|cells| cells.len() == names.len())
    };
    let best = separators.iter().copied().min_by_key(|separator| Reverse(fitting(*separator).count()));
    let separator = best.unwrap_or(',');
    let spaced = fitting(separator).all(|cells| cells.iter().skip(1).all(|cell| cell.starts_with(' ')));
    Header { line: 0, separator, spaced, names: names.to_vec() }
}

/// The header is the record that names most of the columns that the eval reads. Failing that, it is the first with
/// several cells.
fn find_header(
    head: &[Numbered<String>],
    separators: &[char],
    columns: &Columns,
    quotes: Option<bool>,
) -> Option<Header> {
    let candidates = separators.iter().flat_map(|&separator| {
        Records::new(head.iter().cloned(), separator, quotes).filter_map(move |(line, cells)| {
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
    fn title(&self) -> String {
        if self.line == 0 { "`columns`".into() } else { format!("the header on line {}", self.line) }
    }

    fn check(&self) -> Result<(), String> {
        if self.names.iter().any(|name| name.contains('\0')) {
            return Err("this is not UTF-8 text; save the file as UTF-8".into());
        }
        let mut seen = HashSet::new();
        match self.names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            Some(name) => {
                let holder = if self.line == 0 { "`columns`" } else { "the header" };
                Err(format!("{holder} has the column `{name}` twice"))
            }
            None => Ok(()),
        }
    }

    fn row(&self, cells: Vec<String>) -> Result<Row, String> {
        let width = self.names.len();
        if cells.len() < width || !cells[width..].iter().all(is_blank) {
            let hint = if cells.len() < width { "" } else { "; put quotes around a cell that holds the separator" };
            return Err(format!(
                "the row has {} cell{} and {} has {width}, separated by {:?}{hint}",
                cells.len(),
                if cells.len() == 1 { "" } else { "s" },
                self.title(),
                self.separator,
            ));
        }
        let is_rule =
            |cell: &String| is_blank(cell) || (cell.contains("--") && cell.trim_matches([' ', ':', '-']).is_empty());
        if self.separator == '|' && cells.iter().all(is_rule) {
            return Err("this is the rule of a Markdown table; save the table as CSV".into());
        }
        let repeats = || self.names.iter().zip(&cells).all(|(name, cell)| name.eq_ignore_ascii_case(cell.trim()));
        if (width > 1 || self.line == 0) && repeats() {
            let hint = if self.line == 0 { ", which is only for a table with no header" } else { "" };
            return Err(format!("the row repeats {}{hint}", self.title()));
        }
        let named = self.names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        let fields = named.map(|(name, cell)| (name.clone(), Value::String(cell))).collect();
        Ok(Row { fields, is_from_table: true, ..Row::default() })
    }
}
