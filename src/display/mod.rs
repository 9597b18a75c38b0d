//! All that the CLI prints. Words pass through [`harmless`], so no model or dataset can steer the terminal.

pub mod analysis;
pub mod lists;
pub mod progress;
pub mod summary;
pub mod transcript;

use std::io::{self, Write};

use comfy_table::{Table, presets};
use indicatif::HumanCount;
use serde::Serialize;

use crate::Outcome;
use crate::exit::{Exit, Failure};

/// Spells out control characters, other than newlines and tabs, and those that reverse the direction of text.
fn harmless(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        match character {
            '\n' | '\t' => plain.push(character),
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => plain.extend(character.escape_unicode()),
            _ if character.is_control() => plain.extend(character.escape_debug()),
            _ => plain.push(character),
        }
    }
    plain
}

/// For text that must stay within its line or cell.
fn one_line(text: &str) -> String {
    harmless(text.trim()).replace(['\n', '\t'], " ")
}

/// To standard output.
pub fn print(text: &str) -> Result<(), Failure> {
    Ok(writeln!(io::stdout(), "{}", harmless(text))?)
}

pub fn print_as<T: Serialize>(json: bool, value: &T, in_words: impl FnOnce(&T) -> String) -> Outcome {
    if json {
        writeln!(io::stdout(), "{}", serde_json::to_string(value).map_err(Failure::service)?)?;
    } else {
        print(&in_words(value))?;
    }
    Ok(Exit::Fine)
}

/// To standard error.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(text));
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

pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

fn number(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(value) if value != 0.0 && !(1e-3..1e9).contains(&value.abs()) => format!("{value:.2e}"),
        Some(value) => format!("{value:.3}"),
    }
}

fn interval(bounds: Option<[f64; 2]>) -> String {
    bounds.map_or("-".into(), |[low, high]| format!("{} to {}", number(Some(low)), number(Some(high))))
}

fn seconds(seconds: f64) -> String {
    match seconds as u64 {
        0..60 => format!("{seconds:.1} s"),
        whole @ 60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}
