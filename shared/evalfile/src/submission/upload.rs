//! A submission as it is sent to a coordinator: JSON Lines, with the eval, then its assets, then rows or samples.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::iter::Peekable;
use std::rc::Rc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalq_core::diagnostics::{Diagnostic, Diagnostics, excerpt};
use evalq_core::files::{AssetKind, asset_name};
use evalq_core::report::{Skipped, TaskSource};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::assets::{AssetWriter, Assets};
use super::prepare::{Entry, RowSource, prepare};
use super::{Submission, read_eval, sweep};
use crate::dataset::{Lines, Origin, Problem, Row, Source};
use crate::limits::{MAX_ROW_BYTES, MAX_SAMPLE_BYTES};
use crate::spec::{self, Eval, Extensions, Flags, Format, Parsed};
use crate::text::decoded;

pub const UPLOAD_MEDIA_TYPE: &str = "application/x-ndjson";

/// What errors call the request's body.
const NAME: &str = "upload";
const CHUNK_BYTES: u64 = 768 << 10;
/// A parsed value takes about 150 bytes, and its text as few as two. In all three formats a value needs one of these
/// marks, so counting them bounds the memory before any is taken.
const VALUE_MARKS: &[u8] = b",[{:=-.?";
const MAX_EVAL_MARKS: usize = 2_000_000;
const MAX_NOTES: usize = 100;
const MAX_SOURCES: usize = 10_000;
const MAX_SKIPPED: usize = 20_000;
/// Of a note, or of an asset's name.
const MAX_LABEL_BYTES: usize = 4096;

/// One line.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Record {
    Eval(Box<RawValue>),
    /// How many samples follow, so that an upload which is cut short is never taken for a whole one.
    Count(u64),
    Note(String),
    Skipped(Skipped),
    /// Only a label: a coordinator fetches nothing.
    Source(TaskSource),
    Asset(Chunk),
    Row(Box<RawValue>),
    Sample(Box<RawValue>),
}

/// Chunks of one name that follow each other make one asset.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Chunk {
    name: String,
    #[serde(default)]
    folder: bool,
    #[serde(default)]
    executable: bool,
    /// Base64.
    data: String,
}

/// All that stands between the eval and the first row.
#[derive(Default)]
struct Preamble {
    count: Option<u64>,
    notes: Vec<String>,
    skipped: Vec<Skipped>,
    sources: Vec<TaskSource>,
    assets: Assets,
    incoming: Option<AssetWriter>,
}

impl Submission {
    pub fn write_upload(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::with_capacity(64 << 10, out);
        let mut write = |record: Record| serde_json::to_writer(&mut out, &record).map(|()| out.write_all(b"\n"))?;
        let eval = Eval { params: sweep::pinned(&self.eval.params), ..self.eval.clone() };
        write(Record::Eval(serde_json::value::to_raw_value(&eval)?))?;
        write(Record::Count(self.sample_count))?;
        self.notes.iter().try_for_each(|note| write(Record::Note(note.clone())))?;
        self.skipped.iter().try_for_each(|task| write(Record::Skipped(task.clone())))?;
        self.sources.iter().try_for_each(|source| write(Record::Source(source.clone())))?;
        for asset in &self.assets {
            let mut file = File::open(&asset.file)?;
            let folder = asset.kind == AssetKind::Folder;
            let executable = asset.kind == AssetKind::File { executable: true };
            loop {
                let mut bytes = Vec::new();
                let length = (&mut file).take(CHUNK_BYTES).read_to_end(&mut bytes)?;
                let data = BASE64_STANDARD.encode(bytes);
                write(Record::Asset(Chunk { name: asset.name.clone(), folder, executable, data }))?;
                if (length as u64) < CHUNK_BYTES {
                    break;
                }
            }
        }
        // Already JSON, so it is not parsed again just to be wrapped.
        self.samples().try_for_each(|sample| writeln!(out, r#"{{"sample":{}}}"#, sample?.json))?;
        out.flush()
    }

    /// Also takes a bare eval with its rows in place. Reads no file, variable or address of this host.
    pub fn from_upload(body: impl Read, media_type: &str, extensions: &Extensions) -> Result<Self, Diagnostics> {
        let media_type = media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let format = match media_type.as_str() {
            UPLOAD_MEDIA_TYPE | "application/jsonl" => return from_records(BufReader::new(decoded(body)), extensions),
            "application/json" => Format::Json,
            "application/yaml" | "application/x-yaml" | "text/yaml" => Format::Yaml,
            "application/toml" => Format::Toml,
            other => {
                let known = format!("{UPLOAD_MEDIA_TYPE}, application/json, application/yaml or application/toml");
                return Err(Diagnostics::one(format!("the content type `{}` is not {known}", excerpt(other))));
            }
        };
        let bytes = read_eval(body).map_err(|error| Diagnostic::in_file(NAME, error))?;
        let parsed = parse(&bytes, format, extensions)?;
        prepare_one(parsed, Assets::default(), RowSource::Inline)
    }
}

fn from_records(body: impl BufRead, extensions: &Extensions) -> Result<Submission, Diagnostics> {
    let lines = Lines::new(body, MAX_SAMPLE_BYTES + r#"{"sample":}"#.len());
    let lines = lines.filter(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim().is_empty()));
    let mut records = lines.map(|(number, line)| (number, line.and_then(|line| record(&line)))).peekable();
    let parsed = match records.next() {
        Some((_, Ok(Record::Eval(eval)))) => parse(eval.get().as_bytes(), Format::Json, extensions)?,
        Some((line, Err(cause))) => return Err(at_line(line, cause).into()),
        _ => return Err(at_line(1, r#"the first line must be {"eval": …}"#).into()),
    };
    let Preamble { count, mut notes, skipped, sources, assets, .. } = Preamble::read(&mut records)?;
    let source = Rc::new(Source::Text(NAME.into()));
    let row_source = match records.peek() {
        None if count.is_none() => RowSource::Inline,
        _ => RowSource::Streamed(Box::new((1..).zip(records).map(move |(position, (number, record))| {
            let entry = record.and_then(|record| entry(position, record)).map_err(Problem::from);
            (Origin { source: Rc::clone(&source), number }, entry)
        }))),
    };
    let mut submission = prepare_one(parsed, assets, row_source)?;
    if let Some(count) = count.filter(|count| *count != submission.sample_count) {
        return Err(Diagnostic::in_file(NAME, format!("{} of {count} samples arrived", submission.sample_count)).into());
    }
    notes.retain(|note| !submission.notes.contains(note));
    submission.notes.append(&mut notes);
    (submission.skipped, submission.sources) = (skipped, sources);
    Ok(submission)
}

fn parse(eval: &[u8], format: Format, extensions: &Extensions) -> Result<Parsed, Diagnostics> {
    if eval.iter().filter(|byte| VALUE_MARKS.contains(byte)).count() > MAX_EVAL_MARKS {
        let advice = "send its rows as records of their own, and its long texts as assets";
        let message = format!("the eval has over {MAX_EVAL_MARKS} values and punctuation marks; {advice}");
        return Err(Diagnostic::in_file(NAME, message).into());
    }
    spec::parse(NAME, eval, format, &Flags::default(), extensions)
}

fn prepare_one(parsed: Parsed, assets: Assets, row_source: RowSource) -> Result<Submission, Diagnostics> {
    let params = sweep::single_values(&parsed.eval.params).map_err(|problem| problem.diagnostic(&parsed.places))?;
    prepare(parsed, params, assets, row_source)
}

fn record(line: &str) -> Result<Record, String> {
    let cause = |error: serde_json::Error| excerpt(&error.to_string());
    serde_json::from_str(line).map_err(|error| format!(r#"expected a record such as {{"row": …}}: {}"#, cause(error)))
}

fn entry(position: u64, record: Record) -> Result<Entry, String> {
    let parse = |json: &RawValue| Row::parse(json.get()).map_err(|error| error.message);
    match record {
        Record::Row(row) if row.get().len() > MAX_ROW_BYTES => {
            Err(format!("the row is over the limit of {} MiB", MAX_ROW_BYTES >> 20))
        }
        Record::Row(row) => Ok(Entry::Row(position, parse(&row)?)),
        Record::Sample(sample) => serde_json::from_value(Value::Object(parse(&sample)?.fields))
            .map(Entry::Sample)
            .map_err(|error| format!("not a sample: {}", excerpt(&error.to_string()))),
        _ => Err("only rows and samples can follow the first row".into()),
    }
}

impl Preamble {
    fn read(records: &mut Peekable<impl Iterator<Item = (usize, Result<Record, String>)>>) -> Result<Self, Diagnostic> {
        let (mut preamble, mut last) = (Self::default(), 1);
        while let Some((line, record)) =
            records.next_if(|(_, record)| !matches!(record, Ok(Record::Row(_) | Record::Sample(_))))
        {
            record.map_err(io::Error::other).and_then(|record| preamble.add(record)).map_err(|e| at_line(line, e))?;
            last = line;
        }
        preamble.end_asset().map_err(|error| at_line(last, error))?;
        Ok(preamble)
    }

    fn add(&mut self, record: Record) -> io::Result<()> {
        match record {
            Record::Count(count) => self.count = Some(count),
            Record::Note(note) if self.notes.len() < MAX_NOTES && note.len() <= MAX_LABEL_BYTES => {
                self.notes.push(note)
            }
            Record::Note(_) => {}
            Record::Source(it)
                if self.sources.len() < MAX_SOURCES && it.url.len() + it.commit.len() <= MAX_LABEL_BYTES =>
            {
                self.sources.push(it);
            }
            Record::Source(_) => {
                return Err(io::Error::other(format!(
                    "a run can name {MAX_SOURCES} sources, each in {MAX_LABEL_BYTES} bytes"
                )));
            }
            Record::Skipped(task)
                if self.skipped.len() < MAX_SKIPPED && task.id.len() + task.reason.len() <= MAX_LABEL_BYTES =>
            {
                self.skipped.push(task);
            }
            Record::Skipped(_) => {
                let limits = format!("{MAX_SKIPPED} tasks, each in {MAX_LABEL_BYTES} bytes");
                return Err(io::Error::other(format!("a run can list as skipped at most {limits}")));
            }
            Record::Asset(Chunk { name, .. }) if name.len() > MAX_LABEL_BYTES => {
                return Err(io::Error::other(format!("an asset's name is over the limit of {MAX_LABEL_BYTES} bytes")));
            }
            Record::Asset(Chunk { name, folder, executable, data }) => {
                let name = asset_name(&name);
                if self.incoming.as_ref().is_none_or(|incoming| incoming.name != name) {
                    self.end_asset()?;
                    let kind = if folder { AssetKind::Folder } else { AssetKind::File { executable } };
                    self.incoming = Some(self.assets.begin(name, kind)?);
                }
                let bytes = BASE64_STANDARD.decode(data).map_err(|_| io::Error::other("`data` is not base64"))?;
                self.incoming.iter_mut().try_for_each(|incoming| incoming.write_all(&bytes))?;
            }
            _ => return Err(io::Error::other("an upload holds one eval")),
        }
        Ok(())
    }

    fn end_asset(&mut self) -> io::Result<()> {
        let Some(incoming) = self.incoming.take() else { return Ok(()) };
        let name = excerpt(&incoming.name);
        self.assets.keep(incoming).map_err(|error| io::Error::other(format!("the asset `{name}`: {error}")))
    }
}

fn at_line(line: usize, message: impl std::fmt::Display) -> Diagnostic {
    Diagnostic { line: Some(line), ..Diagnostic::in_file(NAME, message) }
}
