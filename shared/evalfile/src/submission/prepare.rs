//! Turns a parsed eval into a submission: makes each sample, checks it and spools it.

use std::sync::Arc;

use evalq_core::diagnostics::{Diagnostic, Diagnostics, excerpt};
use evalq_core::sample::Sample;
use serde_json::{Map, Value};

use super::assets::Assets;
use super::checks::Checks;
use super::spool::SpoolWriter;
use super::{MAX_SAMPLES, MAX_TOTAL_SAMPLE_BYTES, Submission, functions, sweep};
use crate::agents::{self, Lookup};
use crate::dataset::{Finder, IdGlobs, Origin, Problem, Problems, Renderer, Row, Rows, SampleBuilder};
use crate::limits::MAX_SAMPLE_BYTES;
use crate::spec::{Eval, Fewshot, Parsed, Places};

pub(super) enum Entry {
    /// With its position from 1.
    Row(u64, Row),
    /// Made by a CLI, and trusted no more than a row.
    Sample(Box<Sample>),
}

pub(super) type Entries<'a> = Box<dyn Iterator<Item = (Origin, Result<Entry, Problem>)> + 'a>;

/// Where the rows come from.
pub(super) enum RowSource<'a> {
    /// The eval's `dataset`, which may name files.
    Local { finder: &'a mut Finder, ids: &'a IdGlobs, limit: Option<usize> },
    /// The eval's `dataset`, which may not.
    Inline,
    /// The rest of an upload.
    Streamed(Entries<'a>),
}

pub(super) fn prepare(
    parsed: Parsed,
    params: Map<String, Value>,
    mut assets: Assets,
    row_source: RowSource,
) -> Result<Submission, Diagnostics> {
    let Parsed { mut eval, places } = parsed;
    let placed = |problem: Problem| problem.diagnostic(&places);
    let every_id = &IdGlobs::default();
    let (mut finder, ids, limit, streamed) = match row_source {
        RowSource::Local { finder, ids, limit } => (Some(finder), ids, limit, None),
        RowSource::Inline => (None, every_id, None, None),
        RowSource::Streamed(entries) => (None, every_id, None, Some(entries)),
    };
    sweep::apply(&mut eval, params).map_err(placed)?;
    let dataset = eval.dataset.take();
    if dataset.is_some() == streamed.is_some() {
        let message = if dataset.is_some() { "leave this out when rows follow the eval" } else { "this is missing" };
        return Err(places.diagnostic(&["dataset"], message).into());
    }
    agents::pin(&mut eval, &places, if finder.is_some() { Lookup::Local } else { Lookup::BuiltIn })?;
    functions::add_files(&mut eval, &mut assets).map_err(placed)?;
    let renderer = Renderer::new(&eval, dataset.as_ref());
    let rows = dataset.map(|dataset| Rows::open(dataset, &["dataset"], &renderer, finder.as_deref_mut()));
    let rows = rows.transpose().map_err(placed)?;

    let mut builder = SampleBuilder::new(&eval, &renderer).map_err(placed)?;
    if let Some(fewshot) = eval.fewshot.take() {
        let key = if matches!(fewshot, Fewshot::Detailed(_)) { &["fewshot", "dataset"][..] } else { &["fewshot"] };
        builder.read_examples(
            (fewshot.into(), key),
            rows.as_ref(),
            finder,
            &|path, limit| assets.read(path, limit),
            &places,
        )?;
    }
    let selected = rows.iter().flat_map(|rows| rows.selected(&renderer));
    let selected = selected.map(|(origin, row)| (origin, row.map(|(position, row)| Entry::Row(position, row))));
    let streamed = streamed.into_iter().flatten().map(|(origin, entry)| match entry {
        Ok(Entry::Row(position, row)) => {
            (origin, renderer.normalise(row).map(|row| Entry::Row(position, row)).map_err(Problem::from))
        }
        other => (origin, other),
    });

    let mut checks = Checks::new(&eval, &renderer, &places);
    let (mut accepted, mut problems) = (Accepted::new().map_err(cannot_spool)?, Problems::new(&places));
    let (mut id_filter, mut room) = (ids.id_filter(), limit.unwrap_or(usize::MAX));
    for (origin, entry) in selected.chain(streamed) {
        // A row that is left out is never made a sample, so its faults stop nothing. One with no id is never left out.
        let is_left_out = match &entry {
            Ok(Entry::Row(position, row)) if !ids.is_empty() => {
                builder.id(*position, row).is_ok_and(|id| !id_filter.keeps(&id))
            }
            _ => false,
        };
        if room == 0 && id_filter.all_have_matched() {
            break;
        } else if room == 0 || is_left_out {
            continue;
        }
        room -= 1;
        let sample = entry.and_then(|entry| match entry {
            Entry::Row(position, row) => builder.make(position, row, &|path, limit| assets.read(path, limit)),
            Entry::Sample(sample) => Ok(*sample),
        });
        match sample.and_then(|sample| checks.check(sample, &origin, &mut assets)).and_then(with_json) {
            Ok((sample, json)) => accepted.add(&sample, &json, &places)?,
            Err(problem) => problems.add(&origin, problem),
        }
        if problems.is_full() {
            break;
        }
    }
    let (mut diagnostics, overridden) = checks.finish();
    diagnostics.extend(problems.finish().err().into_iter().flat_map(|diagnostics| diagnostics.0));
    if diagnostics.is_empty() {
        diagnostics.extend(id_filter.finish().err().map(Diagnostic::new));
    }
    if diagnostics.is_empty() && accepted.count == 0 {
        diagnostics.push(places.diagnostic(&["dataset"], no_rows(rows.as_ref())));
    }
    let selection = rows.as_ref().map(Rows::selection);
    let takes_all = limit.is_none() && ids.is_empty();
    let is_whole = takes_all && selection.is_none_or(|chosen| chosen.filter.is_none() && chosen.sample.is_none());
    if diagnostics.is_empty() {
        diagnostics.extend(builder.finish(rows.as_ref()).err().map(placed));
    }
    if diagnostics.is_empty() && is_whole {
        diagnostics.extend(unmatched_overrides(&eval, &overridden, &places));
    }
    if !diagnostics.is_empty() {
        return Err(Diagnostics(diagnostics));
    }
    eval.overrides.retain(|id, _| overridden.contains(id));

    let mut notes: Vec<_> = builder.notes.into_iter().chain(assets.notes.clone()).collect();
    if selection.and_then(|chosen| chosen.sample).is_some_and(|asked| takes_all && accepted.count < asked as u64) {
        notes.push(format!("`sample` asks for more rows than there are, so all {} are used", accepted.count));
    }
    let (assets, copies) = assets.finish();
    let spool = accepted.spool.finish().map_err(cannot_spool)?;
    Ok(Submission {
        eval,
        places,
        sample_count: accepted.count,
        assets,
        notes,
        skipped: Vec::new(),
        sources: Vec::new(),
        spool,
        _copies: copies.map(Arc::new),
    })
}

struct Accepted {
    spool: SpoolWriter,
    count: u64,
    bytes: u64,
}

impl Accepted {
    fn new() -> std::io::Result<Self> {
        Ok(Self { spool: SpoolWriter::new()?, count: 0, bytes: 0 })
    }

    fn add(&mut self, sample: &Sample, json: &[u8], places: &Places) -> Result<(), Diagnostic> {
        self.count += 1;
        self.bytes += json.len() as u64;
        if self.count > MAX_SAMPLES || self.bytes > MAX_TOTAL_SAMPLE_BYTES {
            let limits = format!("{MAX_SAMPLES} samples or {} GiB", MAX_TOTAL_SAMPLE_BYTES >> 30);
            return Err(places.diagnostic(&["dataset"], format!("this is over the limit of {limits} for one run")));
        }
        self.spool.add(sample, json).map_err(cannot_spool)
    }
}

fn with_json(sample: Sample) -> Result<(Sample, Vec<u8>), Problem> {
    let json = serde_json::to_vec(&sample).map_err(|error| error.to_string())?;
    if json.len() > MAX_SAMPLE_BYTES {
        return Err(format!("the sample is over the limit of {} MiB", MAX_SAMPLE_BYTES >> 20).into());
    }
    Ok((sample, json))
}

fn no_rows(rows: Option<&Rows>) -> String {
    let filtered = rows.is_some_and(|rows| rows.selection().filter.is_some());
    let file = rows.and_then(|rows| rows.file_names().next()).map(|name| format!(" in `{name}`")).unwrap_or_default();
    format!("the dataset is empty: there are no rows{file}{}", if filtered { " that pass `filter`" } else { "" })
}

fn unmatched_overrides<'a>(
    eval: &'a Eval,
    matched: &'a std::collections::HashSet<String>,
    places: &'a Places,
) -> impl Iterator<Item = Diagnostic> + 'a {
    let unmatched = eval.overrides.keys().filter(|id| !matched.contains(*id));
    unmatched.map(|id| places.diagnostic(&["overrides", id], format!("no sample has the id `{}`", excerpt(id))))
}

fn cannot_spool(error: std::io::Error) -> Diagnostic {
    Diagnostic::new(format!(
        "cannot write the samples to a temporary file in {}: {error}",
        std::env::temp_dir().display()
    ))
}
