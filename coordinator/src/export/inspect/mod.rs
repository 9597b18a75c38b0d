//! Inspect AI's `.eval` log: a zip of JSON files, one for each finished trial and three about the run.
//!
//! Inspect refuses a whole log over one null score or metric, so what has no value is left out or put in metadata.

mod events;
mod header;
mod hosted;
mod messages;
mod sample;

use std::io::{self, BufWriter, Seek, Write};

use evalq_core::inspect::{InspectRecord, InspectUsage};
use evalq_core::plan::Plan;
use evalq_core::report::RunStatus;
use evalq_core::trial::{LoggedTrial, ScoreRow, TrialRecord, TrialState};
use indexmap::IndexSet;
use jiff::Timestamp;
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

pub use self::hosted::InspectTaskLog;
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
    hosted: Option<InspectTaskLog>,
    trials: impl Iterator<Item = io::Result<LoggedTrial>>,
    out: impl Write,
) -> io::Result<()> {
    let created = run.created_at.parse().map_err(io::Error::other)?;
    let log = Log { run, plan, model: run.model.as_deref().unwrap_or("none/none"), created };
    let mut zip = ZipWriter::new_stream(BufWriter::new(out));
    // Every version of Inspect reads deflate. At its usual level, it takes most of an export's time.
    let member =
        SimpleFileOptions::default().compression_method(CompressionMethod::Deflated).compression_level(Some(1));

    // A zip is written one member at a time, so the summaries wait in a file.
    let mut summaries = BufWriter::new(tempfile::tempfile()?);
    let mut separator = "";
    let (mut ids, mut usage) = (IndexSet::new(), InspectUsage::new());
    let mut scores = SampleScores::collector(plan);
    for trial in trials {
        let LoggedTrial { record: trial, events } = trial?;
        if !matches!(trial.state, TrialState::Completed | TrialState::Errored) {
            continue;
        }
        let sample = Sample::new(&log, &trial);
        // A trial that was errored by something outside the task has none.
        let record = hosted.as_ref().and(InspectRecord::last_in(&events));
        // Inspect looks a sample up by the id in its record.
        let own_name = record.as_ref().filter(|_| !trial.sample_id.split('/').any(|part| part == ".."));
        let own_name = own_name.map(|_| format!("samples/{}_epoch_{}.json", trial.sample_id, trial.epoch));
        zip.start_file(own_name.unwrap_or_else(|| sample.file_name()), member)?;
        summaries.write_all(separator.as_bytes())?;
        if let Some(record) = record {
            zip.write_all(record.sample.as_bytes())?;
            summaries.write_all(record.summary.as_bytes())?;
            hosted::add_usage(&mut usage, &record.usage);
            ids.insert(record.id.clone());
        } else {
            zip.write_all(&serde_json::to_vec(&sample.in_full())?)?;
            serde_json::to_writer(&mut summaries, &sample.summary())?;
            ids.insert(safe_id(&trial.sample_id).into());
        }
        separator = ",";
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
    match hosted.as_ref().and_then(|hosted| hosted.results.as_ref()) {
        Some(results) => zip.write_all(results.reductions.as_bytes())?,
        None => write_reductions(&log, &scores.finish(), BufWriter::new(&mut zip))?,
    }

    zip.start_file("header.json", member)?;
    let header = header::header(&log, &ids);
    let header = match &hosted {
        Some(hosted) => hosted.header(header, &usage)?,
        None => header.to_string(),
    };
    zip.write_all(header.as_bytes())?;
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
        used: Default::default(),
        values: trial.outcome.scores.into_iter().map(|(name, score)| (name, score.value)).collect(),
        causes: Vec::new(),
    }
}

/// Piece by piece, since a million samples as one JSON value would not fit in memory.
fn write_reductions(log: &Log, scores: &SampleScores, mut out: impl Write) -> io::Result<()> {
    let separators = || std::iter::once("").chain(std::iter::repeat(","));
    write!(out, "[")?;
    for ((name, samples), separator) in scores.scores().zip(separators()) {
        write!(
            out,
            r#"{separator}{{"scorer":{},"reducer":{},"samples":["#,
            json!(name),
            json!(log.plan.reduce.first())
        )?;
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
