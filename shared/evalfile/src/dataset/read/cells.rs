//! Splits the lines of a CSV or TSV file into cells.
//!
//! The `csv` crate never reports a bad quote: it joins the rows that follow into one cell, and samples go missing.

use super::Numbered;
use crate::limits::{MAX_ROW_BYTES, MAX_ROW_VALUES};

pub(super) struct Records<I> {
    pub lines: I,
    pub separator: char,
    /// Whether a space after the separator belongs to it, as in `a, b, c`.
    pub spaced: bool,
    /// Whether quotes enclose cells, if the eval says.
    pub quotes: Option<bool>,
    /// The number of columns, once it is known.
    pub width: Option<usize>,
}

/// What is known of a record that goes on over several lines.
struct Span {
    room: usize,
    lines: usize,
    /// Whether each line so far could also be a row of its own. `None` while there is one line.
    could_be_rows: Option<bool>,
}

impl<I: Iterator<Item = Numbered<String>>> Records<I> {
    pub fn new(lines: I, separator: char, quotes: Option<bool>) -> Self {
        Self { lines, separator, spaced: false, quotes, width: None }
    }

    fn record(&mut self, mut line: String) -> Result<Vec<String>, String> {
        let (mut cells, mut at, mut span) =
            (Vec::new(), 0, Span { room: MAX_ROW_BYTES, lines: 1, could_be_rows: None });
        while cells.len() < MAX_ROW_VALUES {
            let rest = &line[at..];
            match rest.trim_start_matches(' ').strip_prefix('"') {
                Some(inside) if self.quotes.unwrap_or_else(|| !self.is_quotation(inside)) => {
                    at = line.len() - inside.len();
                    cells.push(self.quoted(&mut line, &mut at, &mut span)?);
                }
                _ => {
                    let length = rest.find(self.separator).unwrap_or(rest.len());
                    cells.push(rest[..length].to_owned());
                    at += length;
                }
            }
            // Where the separator looks like prose, two lines fit by chance too often.
            if at == line.len() && span.could_be_rows == Some(true) && (!self.spaced || span.lines > 2) {
                return Err(
                    "a quote in this row joins lines that could each be a row; set `dataset.quotes` to false if \
                            they are rows, and to true if they are one"
                        .into(),
                );
            } else if at == line.len() {
                return Ok(cells);
            }
            at += self.separator.len_utf8();
            at += usize::from(self.spaced && line[at..].starts_with(' '));
        }
        Err(format!("the row has over {MAX_ROW_VALUES} cells"))
    }

    /// Many programs write TSV with no quoting at all, so there `"Stop," she said` is a cell as it stands.
    fn is_quotation(&self, inside: &str) -> bool {
        self.separator == '\t' && closing_quote(inside).is_some_and(|quote| self.cell_end(inside, quote).is_none())
    }

    /// A doubled quote shows that the writer quoted. A comma or semicolon before a space or the line's end is prose,
    /// and ends no cell.
    fn could_be_row(&self, line: &str) -> bool {
        let is_prose =
            |cell: &str| self.separator != '\t' && (cell.is_empty() || (cell.starts_with(' ') && !self.spaced));
        let cells = || 1 + line.split(self.separator).skip(1).filter(|cell| !is_prose(cell)).count();
        let fits = |width| width > 1 && (line.trim().is_empty() || cells() == width);
        self.quotes.is_none() && self.width.is_some_and(fits) && !line.contains("\"\"")
    }

    /// Where the cell ends, if only spaces lie between that and its closing quote.
    fn cell_end(&self, line: &str, quote: usize) -> Option<usize> {
        let after = line[quote + 1..].trim_start_matches(' ');
        (after.is_empty() || after.starts_with(self.separator)).then_some(line.len() - after.len())
    }

    /// Reads on from just inside the opening quote, through further lines if need be, to the end of the cell.
    fn quoted(&mut self, line: &mut String, at: &mut usize, span: &mut Span) -> Result<String, String> {
        const UNCLOSED: &str = "a quote opens a cell in this row and does not close it; write a quote in a cell as \"\", \
                                or set `dataset.quotes` to false if the file quotes no cell";
        let mut cell = String::new();
        loop {
            if let Some(length) = closing_quote(&line[*at..]) {
                cell.push_str(&line[*at..*at + length]);
                *at = self.cell_end(line, *at + length).ok_or(UNCLOSED)?;
                return Ok(cell.replace("\"\"", "\""));
            }
            cell.push_str(&line[*at..]);
            cell.push('\n');
            span.room = span.room.checked_sub(line.len() + 1).ok_or(UNCLOSED)?;
            let so_far = span.could_be_rows.unwrap_or_else(|| self.could_be_row(line));
            (*line, *at) = (self.lines.next().ok_or(UNCLOSED)?.1?, 0);
            span.lines += 1;
            span.could_be_rows = Some(so_far && self.could_be_row(line));
        }
    }
}

/// The first quote that is not doubled.
fn closing_quote(text: &str) -> Option<usize> {
    let mut from = 0;
    loop {
        let quote = from + text[from..].find('"')?;
        if !text[quote + 1..].starts_with('"') {
            return Some(quote);
        }
        from = quote + 2;
    }
}

impl<I: Iterator<Item = Numbered<String>>> Iterator for Records<I> {
    type Item = Numbered<Vec<String>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (number, line) = self.lines.next()?;
        Some((number, line.and_then(|line| self.record(line))))
    }
}
