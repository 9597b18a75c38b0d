//! Writes a table of runs for a terminal, a paper or a spreadsheet. Names stay text in each.

use std::io;

use evalq_core::words::{NOTHING, estimate, number, visible};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::csv::escape_formula;
use crate::reports::grid::{Grid, GridCell};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum GridFormat {
    Text,
    Markdown,
    Csv,
    Latex,
    #[default]
    Json,
}

/// A sign after a number, as text and in LaTeX, with what it means and where it stands.
type Mark = (&'static str, &'static str, &'static str, fn(&GridCell) -> bool);

const MARKS: [Mark; 3] = [
    (
        "↓",
        r"\downarrow",
        "lower than the row's highest, with p under 0.05 by a paired test after Holm's correction",
        |it| it.significant,
    ),
    ("?", "?", "not tested, since its samples cannot be paired with those of the row's highest", |it| {
        it.untested.is_some()
    }),
    ("†", r"\dagger", "leaves out trials that are unfinished, errored or unscored", |it| it.incomplete),
];

impl GridCell {
    fn marks(&self) -> impl Iterator<Item = &'static Mark> {
        MARKS.iter().filter(|(.., applies)| applies(self))
    }

    pub fn signs(&self) -> String {
        self.marks().map(|(sign, ..)| format!(" {sign}")).collect()
    }
}

fn one_line(text: &str) -> String {
    visible(text).replace(['\r', '\n', '\t'], " ")
}

fn markdown(text: &str) -> String {
    let (text, mut escaped) = (Vec::from_iter(one_line(text).chars()), String::new());
    for (at, &character) in text.iter().enumerate() {
        // Inside a word, `_` is no markup.
        let is_inner =
            at > 0 && text[at - 1].is_alphanumeric() && text.get(at + 1).is_some_and(|it| it.is_alphanumeric());
        if r"\|*`[]<>&~$".contains(character) || (character == '_' && !is_inner) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

fn latex(text: &str) -> String {
    let escape = |character| match character {
        '#' | '$' | '%' | '&' | '_' | '{' | '}' => format!("\\{character}"),
        '\\' => r"\textbackslash{}".into(),
        '~' => r"\textasciitilde{}".into(),
        '^' => r"\textasciicircum{}".into(),
        '<' => r"\textless{}".into(),
        '>' => r"\textgreater{}".into(),
        '|' => r"\textbar{}".into(),
        // The end of the row before would take these for its own.
        '[' | '*' => format!("{{{character}}}"),
        other => other.into(),
    };
    one_line(text).chars().map(escape).collect()
}

impl Grid {
    pub fn written_as(&self, format: GridFormat) -> io::Result<String> {
        Ok(match format {
            GridFormat::Text => self.as_text(),
            GridFormat::Markdown => self.as_markdown(),
            GridFormat::Csv => self.as_csv()?,
            GridFormat::Latex => self.as_latex(),
            GridFormat::Json => serde_json::to_string(self)? + "\n",
        })
    }

    fn marks(&self) -> impl Iterator<Item = &'static Mark> {
        MARKS.iter().filter(|(.., applies)| self.rows.iter().flat_map(|row| row.cells.iter().flatten()).any(applies))
    }

    /// What the numbers are, and each sign that is used.
    pub fn legend(&self) -> impl Iterator<Item = String> {
        let signs = self.marks().map(|(sign, _, meaning, _)| format!("{sign} {meaning}."));
        ["Mean ± standard error.".to_owned()].into_iter().chain(signs)
    }

    /// The titles, and then each row.
    fn lines(&self, name: fn(&str) -> String, nothing: &str, cell: impl Fn(&GridCell) -> String) -> Vec<Vec<String>> {
        let titles = ["eval", "score"].into_iter().chain(self.columns.iter().map(String::as_str)).map(name).collect();
        let rows = self.rows.iter().map(|row| {
            let cells =
                row.cells.iter().map(|it| it.as_ref().filter(|it| it.mean.is_some()).map_or(nothing.into(), &cell));
            [name(&row.eval), name(&row.label())].into_iter().chain(cells).collect()
        });
        [titles].into_iter().chain(rows).collect()
    }

    fn as_text(&self) -> String {
        let lines = self.lines(one_line, NOTHING, |cell| estimate(cell.mean, cell.stderr) + &cell.signs());
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or_default();
        let widths = Vec::from_iter((0..lines[0].len()).map(width));
        let padded = lines.iter().map(|line| {
            let cells = line
                .iter()
                .zip(&widths)
                .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
            String::from_iter(cells).trim_end().to_owned()
        });
        padded.chain([String::new()]).chain(self.legend()).map(|line| line + "\n").collect()
    }

    fn as_markdown(&self) -> String {
        let mut lines = self.lines(markdown, NOTHING, |cell| {
            let bold = if cell.highest { "**" } else { "" };
            format!("{bold}{}{bold}{}", estimate(cell.mean, cell.stderr), cell.signs())
        });
        lines.insert(1, (0..lines[0].len()).map(|column| if column < 2 { "---" } else { "---:" }.into()).collect());
        let rows = String::from_iter(lines.iter().map(|line| format!("| {} |\n", line.join(" | "))));
        format!("{rows}\n{}\n", Vec::from_iter(self.legend()).join(" "))
    }

    /// It needs no package.
    fn as_latex(&self) -> String {
        let lines = self.lines(latex, "--", |cell| {
            let figure = |value| match number(value).split_once('e') {
                Some((digits, power)) => format!(r"{digits} \cdot 10^{{{power}}}"),
                None => number(value),
            };
            let mean = if cell.highest { format!(r"\mathbf{{{}}}", figure(cell.mean)) } else { figure(cell.mean) };
            let error = cell.stderr.map(|_| format!(r" \pm {}", figure(cell.stderr))).unwrap_or_default();
            let signs = String::from_iter(cell.marks().map(|(_, sign, ..)| *sign));
            format!("${mean}{error}{}$", if signs.is_empty() { signs } else { format!("{{}}^{{{signs}}}") })
        });
        let mut rows = lines.iter().map(|line| format!("{} \\\\\n", line.join(" & ")));
        let (titles, columns) = (rows.next().unwrap_or_default(), "r".repeat(self.columns.len()));
        let legend = String::from_iter(self.marks().map(|(_, sign, meaning, _)| format!("% ${sign}$ {meaning}.\n")));
        let rows = String::from_iter(rows);
        format!(
            "\\begin{{tabular}}{{ll{columns}}}\n\\hline\n{titles}\\hline\n{rows}\\hline\n\\end{{tabular}}\n{legend}"
        )
    }

    /// Four columns for each of the table's, with numbers that are not rounded.
    fn as_csv(&self) -> io::Result<String> {
        let mut out = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
        let name = |text: &str| escape_formula(&one_line(text)).into_owned();
        let titles = self.columns.iter().flat_map(|it| ["", " stderr", " p", " incomplete"].map(|end| name(it) + end));
        out.write_record(["eval".to_owned(), "score".to_owned()].into_iter().chain(titles))?;
        for row in &self.rows {
            let numbers = row.cells.iter().flat_map(|cell| {
                cell.as_ref().map_or([None; 4], |it| [it.mean, it.stderr, it.p_value, Some(it.incomplete.into())])
            });
            let numbers = numbers.map(|number| number.map(|number| format!("{number:?}")).unwrap_or_default());
            out.write_record([name(&row.eval), name(&row.label())].into_iter().chain(numbers))?;
        }
        Ok(String::from_utf8_lossy(&out.into_inner().map_err(|error| error.into_error())?).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn names_stay_text_in_every_format() {
        let cell = |mean, highest: bool| json!({"run": "", "mean": mean, "stderr": 0.0001, "incomplete": false, "highest": highest, "significant": !highest});
        let row = json!({"eval": "[a_b]\n\\x", "score": "_s_", "is_macro": false, "cells": [cell(1., true), cell(0.5, false), null]});
        let grid: Grid = serde_json::from_value(json!({"columns": ["=1|<i>", "50%", "c"], "rows": [row]})).unwrap();
        let lines = |format| Vec::from_iter(grid.written_as(format).unwrap().lines().map(String::from));
        assert_eq!(lines(GridFormat::Markdown)[0], r"| eval | score | =1\|\<i\> | 50% | c |");
        assert_eq!(
            lines(GridFormat::Markdown)[2],
            r"| \[a_b\] \\x | \_s\_ | **1.000 ± 1.00e-4** | 0.500 ± 1.00e-4 ↓ | – |"
        );
        assert!(lines(GridFormat::Csv)[0].starts_with(r#""eval","score","'=1|<i>","'=1|<i> stderr""#));
        assert!(lines(GridFormat::Latex)[2].contains(r"=1\textbar{}\textless{}i\textgreater{} & 50\%"));
        let start = r"{[}a\_b] \textbackslash{}x & \_s\_ & $\mathbf{1.000} \pm 1.00 \cdot 10^{-4}$ & ";
        assert!(lines(GridFormat::Latex)[4].starts_with(start), "{:?}", lines(GridFormat::Latex));
        assert!(lines(GridFormat::Text)[4].starts_with("↓ lower than"));
    }
}
