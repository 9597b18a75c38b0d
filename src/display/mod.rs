//! All that the CLI prints. Text passes through [`visible`], so no model or dataset can send control codes to the
//! terminal.

pub mod analysis;
pub mod lists;
pub mod progress;
pub mod summary;
pub mod transcript;

use std::io::{self, Write};

use comfy_table::{Table, presets};
use evalq_core::words::{count, duration, estimate, interval, number, visible};
use serde::Serialize;

use crate::exit::{Exit, Failure, Outcome};

/// For text that must stay within its line or cell.
fn one_line(text: &str) -> String {
    visible(text.trim()).replace(['\n', '\t'], " ")
}

/// To standard output.
pub fn print(text: &str) -> Result<(), Failure> {
    print_unescaped(&visible(text))
}

fn print_unescaped(text: &str) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        // A reader such as `head` has closed the pipe. The exit code must still say how the run went.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub fn print_as<T: Serialize>(json: bool, value: &T, as_text: impl FnOnce(&T) -> String) -> Outcome {
    if json {
        print_unescaped(&serde_json::to_string(value).map_err(Failure::service)?)?;
    } else {
        print(&as_text(value))?;
    }
    Ok(Exit::Fine)
}

/// To standard error.
pub fn inform(text: &str) {
    let _ = writeln!(io::stderr(), "{}", visible(text));
}

pub fn note(text: &str) {
    inform(&format!("note: {text}"));
}

pub fn report(failure: &Failure) -> Exit {
    failure.message.lines().for_each(|line| inform(&format!("error: {line}")));
    failure.exit
}

pub fn table<R: IntoIterator<Item = String>>(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = R>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header.into_iter().map(|title| one_line(&title.to_string())));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

pub fn counted(amount: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(amount), if amount == 1 { "" } else { "s" })
}
