//! Turns what is wrong with rows into errors that name the file and line, and keeps their number readable.

use std::fmt::{self, Display};
use std::rc::Rc;

use evalq_core::diagnostics::{Diagnostic, Diagnostics, excerpt};
use indexmap::IndexMap;

use crate::spec::Places;

const SHOWN: usize = 20;
/// Reading stops after this many.
const COUNTED: usize = 10_000;

#[derive(Debug)]
pub(crate) enum Source {
    /// A text file, whose rows go by their lines.
    Text(String),
    /// A file with no lines, whose rows go by their positions.
    Binary(String),
    /// A list at this key of the eval.
    Inline(Vec<&'static str>),
}

#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub source: Rc<Source>,
    /// From 1, or 0 for the source as a whole.
    pub number: usize,
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.source {
            Source::Text(file) => write!(f, "{file}:{}", self.number),
            Source::Binary(file) => write!(f, "{file} (row {})", self.number),
            Source::Inline(key) => write!(f, "{}[{}]", key.join("."), self.number.saturating_sub(1)),
        }
    }
}

/// Why a row makes no sample.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    /// The eval's key that failed for this row. Empty when the row itself is at fault.
    key: Vec<String>,
    message: String,
    is_service_error: bool,
}

impl Problem {
    pub fn at(key: &[impl AsRef<str>], message: impl Display) -> Self {
        Self { key: key.iter().map(|step| step.as_ref().to_owned()).collect(), ..message.to_string().into() }
    }

    pub fn service_error(message: String) -> Self {
        Self { is_service_error: true, ..message.into() }
    }

    /// The same, as a problem with the file that `key` names.
    pub fn with_file(self, key: &[&str], file: &str) -> Self {
        Self {
            is_service_error: self.is_service_error,
            ..Self::at(key, format!("`{}`: {}", excerpt(file), self.message))
        }
    }

    pub fn diagnostic(&self, places: &Places) -> Diagnostic {
        Diagnostic { is_service_error: self.is_service_error, ..places.diagnostic(&self.key, &self.message) }
    }
}

impl From<String> for Problem {
    fn from(message: String) -> Self {
        Self { key: Vec::new(), message, is_service_error: false }
    }
}

impl From<&str> for Problem {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

pub(crate) struct Problems<'a> {
    places: &'a Places,
    of_rows: Vec<Diagnostic>,
    /// A mistake in the eval fails alike for every row, so it is reported once, with its first row and the rest's
    /// count.
    of_keys: IndexMap<Problem, (Origin, usize)>,
    total: usize,
    hidden: usize,
}

impl<'a> Problems<'a> {
    pub fn new(places: &'a Places) -> Self {
        Self { places, of_rows: Vec::new(), of_keys: IndexMap::new(), total: 0, hidden: 0 }
    }

    pub fn add(&mut self, origin: &Origin, problem: Problem) {
        self.total += 1;
        if let Some((_, more)) = self.of_keys.get_mut(&problem) {
            *more += 1;
        } else if self.of_rows.len() + self.of_keys.len() >= SHOWN {
            self.hidden += 1;
        } else if problem.key.is_empty() {
            self.of_rows.push(self.of_row(origin, problem.message));
        } else {
            self.of_keys.insert(problem, (origin.clone(), 0));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.total == 0
    }

    pub fn is_full(&self) -> bool {
        self.total >= COUNTED
    }

    fn of_row(&self, origin: &Origin, message: String) -> Diagnostic {
        let number = Some(origin.number).filter(|number| *number > 0);
        match &*origin.source {
            Source::Text(file) => Diagnostic { line: number, ..Diagnostic::in_file(file, message) },
            Source::Binary(file) => {
                Diagnostic { key: number.map(|row| format!("row {row}")), ..Diagnostic::in_file(file, message) }
            }
            Source::Inline(key) => {
                let index = origin.number.saturating_sub(1).to_string();
                self.places.diagnostic(&[key.as_slice(), &[&index]].concat(), message)
            }
        }
    }

    pub fn finish(self) -> Result<(), Diagnostics> {
        let at_least = if self.is_full() { "at least " } else { "" };
        let of_keys = self.of_keys.iter().map(|(problem, (origin, more))| {
            let mut diagnostic = problem.diagnostic(self.places);
            let more = if *more > 0 { format!(" and {at_least}{more} more") } else { String::new() };
            diagnostic.message = format!("{} (for the row at {origin}{more})", diagnostic.message);
            diagnostic
        });
        let count = (self.hidden > 0).then(|| Diagnostic::new(format!("and {at_least}{} more faults", self.hidden)));
        let diagnostics: Vec<_> = of_keys.chain(self.of_rows).chain(count).collect();
        if diagnostics.is_empty() { Ok(()) } else { Err(Diagnostics(diagnostics)) }
    }
}
