//! A submission from an Inspect task that a host has described.

use std::fs::File;
use std::io::BufReader;
use std::rc::Rc;

use evalq_core::diagnostics::{Diagnostic, Diagnostics};

use super::Submission;
use super::assets::Assets;
use super::prepare::{Entry, RowSource, prepare};
use crate::dataset::{Lines, Origin, Problem, Source};
use crate::inspect::Description;
use crate::limits::MAX_SAMPLE_BYTES;
use crate::options::Options;
use crate::spec::{self, Flags, Format, Parsed, Places};

impl Submission {
    pub fn from_inspect(task: &Description, options: &Options) -> Result<Self, Diagnostics> {
        let eval = task.eval(options)?;
        let (name, json) = (eval.name.clone(), serde_json::to_vec(&eval).map_err(Diagnostics::one)?);
        // No user has seen the eval's text, so its lines would mean nothing.
        let unplaced = |found| Diagnostic { line: None, column: None, ..found };
        let parsed = spec::parse(&name, &json, Format::Json, &Flags::default(), &options.extensions);
        let eval = parsed.map_err(|all| Diagnostics(all.0.into_iter().map(unplaced).collect()))?.eval;

        let lines = Lines::new(BufReader::new(File::open(&task.samples).map_err(Diagnostics::one)?), MAX_SAMPLE_BYTES);
        let source = Rc::new(Source::Binary(name));
        let entries = lines.map(|(number, line)| {
            let sample = line.and_then(|line| serde_json::from_str(&line).map_err(|error| error.to_string()));
            (Origin { source: Rc::clone(&source), number }, sample.map(Entry::Sample).map_err(Problem::from))
        });
        let assets = Assets::of_inspect_task(task.file()).map_err(Diagnostics::one)?;
        let parsed = Parsed { eval, places: Places::default() };
        prepare(parsed, task.params.clone(), assets, RowSource::Streamed(Box::new(entries)))
    }
}
