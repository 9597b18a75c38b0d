//! Inspect AI's `.eval` log: a zip of JSON files, one for each finished trial and three about the run.
//!
//! Inspect refuses a whole log over one null score or metric, so what has no value is left out or put in metadata.

mod events;
mod header;
mod messages;
mod sample;

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

use evalq_core::plan::Plan;
use evalq_core::report::RunStatus;
use evalq_core::trial::{ScoreRow, TrialRecord, TrialState};
use indexmap::IndexSet;
use jiff::Timestamp;
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use self::sample::{Sample, safe_id};
use crate::reports::SampleScores;

/// What every part of the log needs to know.
struct Log<'a> {
    run: &'a RunStatus,
    plan: &'a Plan,
    model: &'a str,
    created: Timestamp,
}

pub fn write(
    run: &RunStatus,
    plan: &Plan,
    trials: impl Iterator<Item = io::Result<TrialRecord>>,
    out: File,
) -> io::Result<()> {
    let created = run.created_at.parse().map_err(io::Error::other)?;
    let log = Log { run, plan, model: run.model.as_deref().unwrap_or("none/none"), created };
    let mut zip = ZipWriter::new_stream(BufWriter::new(out));
    // Every version of Inspect reads deflate.
    let member = SimpleFileOptions::default().compression_method(CompressionMethod::Deflated);

    // A zip is written one member at a time, so the summaries wait in a file.
    let mut summaries = BufWriter::new(tempfile::tempfile()?);
    let mut separator = "";
    let mut ids = IndexSet::new();
    let mut scores = SampleScores::collector(plan);
    for trial in trials {
        let trial = trial?;
        if !matches!(trial.state, TrialState::Completed | TrialState::Errored) {
            continue;
        }
        let sample = Sample::new(&log, &trial);
        zip.start_file(sample.file_name(), member)?;
        zip.write_all(&serde_json::to_vec(&sample.in_full())?)?;
        summaries.write_all(separator.as_bytes())?;
        serde_json::to_writer(&mut summaries, &sample.summary())?;
        separator = ",";
        ids.insert(safe_id(&trial.sample_id).into_owned());
        scores.add(&score_row(trial));
    }

    let mut summaries = summaries.into_inner()?;
    let is_large = summaries.stream_position()? >= u64::from(u32::MAX / 2);
    summaries.rewind()?;
    zip.start_file("summaries.json", member.large_file(is_large))?;
    zip.write_all(b"[")?;
    io::copy(&mut summaries, &mut zip)?;
    zip.write_all(b"]")?;

    zip.start_file("reductions.json", member.large_file(is_large))?;
    write_reductions(&log, &scores.finish(), BufWriter::new(&mut zip))?;

    zip.start_file("header.json", member)?;
    zip.write_all(&serde_json::to_vec(&header::header(&log, &ids))?)?;
    zip.finish()?.flush()
}

fn score_row(trial: TrialRecord) -> ScoreRow {
    ScoreRow {
        trial: 0,
        sample_id: trial.sample_id,
        state: trial.state,
        ended_by: trial.outcome.ended_by,
        group: None,
        cluster: None,
        fingerprint: 0,
        values: trial.outcome.scores.into_iter().map(|(name, score)| (name, score.value)).collect(),
        causes: Vec::new(),
    }
}

/// Piece by piece, since a million samples as one JSON value would not fit in memory.
fn write_reductions(log: &Log, scores: &SampleScores, mut out: impl Write) -> io::Result<()> {
    let separators = || std::iter::once("").chain(std::iter::repeat(","));
    write!(out, "[")?;
    for ((name, samples), separator) in scores.scores().zip(separators()) {
        write!(out, r#"{separator}{{"scorer":{},"reducer":{},"samples":["#, json!(name), json!(log.plan.reduce))?;
        for ((id, value), separator) in samples.zip(separators()) {
            write!(out, "{separator}{}", json!({"sample_id": safe_id(id), "value": value}))?;
        }
        write!(out, "]}}")?;
    }
    write!(out, "]")?;
    out.flush()
}

/// Drops an object's null fields, which Inspect's viewer does not expect.
fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

impl Log<'_> {
    /// The time that is `seconds` after the run's submission.
    fn time(&self, seconds: f64) -> String {
        let later = jiff::SignedDuration::try_from_secs_f64(seconds).and_then(|gap| self.created.checked_add(gap));
        format!("{:.3}", later.unwrap_or(self.created))
    }
}
