//! CSV that is safe to open in a spreadsheet, whatever a model or a dataset wrote.

use std::borrow::Cow;
use std::io::{self, Write};

use csv::{QuoteStyle, Terminator, WriterBuilder};
use evalq_core::trial::TrialRecord;

use super::table::{Cell, Column};

/// Without it, Excel reads the file in a legacy code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// With their full-width forms, which East Asian spreadsheets accept.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub fn write(
    columns: &[Column],
    trials: impl Iterator<Item = io::Result<TrialRecord>>,
    mut out: impl Write,
) -> io::Result<()> {
    out.write_all(BYTE_ORDER_MARK.as_bytes())?;
    // All text is quoted, so that an importer which also splits at `;` or a tab finds no new cell inside it.
    let mut out =
        WriterBuilder::new().terminator(Terminator::CRLF).quote_style(QuoteStyle::NonNumeric).from_writer(out);
    out.write_record(columns.iter().map(|column| escape_formula(&column.name).into_owned()))?;
    for trial in trials {
        let trial = trial?;
        for column in columns {
            match &column.cell {
                Cell::Text(read) => out.write_field(escape_formula(&read(&trial).unwrap_or_default()).as_bytes()),
                Cell::Whole(read) => out.write_field(read(&trial).map(|n| n.to_string()).unwrap_or_default()),
                // `Debug` writes 1e300 where `Display` writes 301 digits.
                Cell::Number(read) => out.write_field(read(&trial).map(|n| format!("{n:?}")).unwrap_or_default()),
            }?;
        }
        out.write_record(None::<&[u8]>)?;
    }
    out.flush()
}

/// Puts an apostrophe before text that could be taken for a formula, and replaces NUL, at which readers stop.
pub(super) fn escape_formula(text: &str) -> Cow<'_, str> {
    let unseen = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}');
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start_matches(unseen).starts_with(FORMULA_STARTS);
    let text: Cow<str> = if text.contains('\0') { text.replace('\0', "\u{fffd}").into() } else { text.into() };
    if is_formula { format!("'{text}").into() } else { text }
}
