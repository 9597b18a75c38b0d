//! Reads the rows of a dataset file as a stream, whatever its format.

mod cells;
mod json;
mod lines;
mod parquet;
mod table;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

pub(crate) use self::lines::Lines;
use super::columns::Columns;
use super::row::Row;
use crate::spec::{DatasetFormat, Selection};
use crate::text::{decoded, refuse_code_fence};

/// Something read, or why it could not be, with the line on which it starts. Parquet counts rows instead.
pub(crate) type Numbered<T> = (usize, Result<T, String>);

/// Goes on after a bad row where it can tell where the next one starts.
pub(super) type Rows = Box<dyn Iterator<Item = Numbered<Row>>>;

const BUFFER_BYTES: usize = 64 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(super) fn format_of(name: &str) -> Result<DatasetFormat, String> {
    let name = name.to_lowercase();
    match name.trim_end_matches(".gz").rsplit('.').next() {
        Some("jsonl" | "ndjson") => Ok(DatasetFormat::Jsonl),
        Some("json") => Ok(DatasetFormat::Json),
        Some("csv") => Ok(DatasetFormat::Csv),
        Some("tsv" | "tab") => Ok(DatasetFormat::Tsv),
        Some("parquet" | "pq") => Ok(DatasetFormat::Parquet),
        Some("xlsx" | "xls" | "ods") => Err("a spreadsheet cannot be read; save it as CSV (UTF-8)".into()),
        _ => Err("the name does not end in .jsonl, .json, .csv, .tsv or .parquet; rename it, or set `format`".into()),
    }
}

/// `columns` are those that the eval reads, by which a header is told from a title above it.
pub(super) fn open(path: &Path, format: DatasetFormat, columns: &Columns, chosen: &Selection) -> io::Result<Rows> {
    let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
    let gzipped = file.fill_buf()?.starts_with(&GZIP_MAGIC);
    let text = |file| {
        let bytes: Box<dyn Read> = if gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let mut text = BufReader::with_capacity(BUFFER_BYTES, decoded(bytes));
        refuse_code_fence(text.fill_buf()?).map_err(io::Error::other)?;
        Ok::<_, io::Error>(text)
    };
    match format {
        DatasetFormat::Jsonl => json::lines(text(file)?, columns),
        DatasetFormat::Json => Ok(json::values(text(file)?, columns)),
        DatasetFormat::Csv => Ok(table::rows(text(file)?, ',', columns, chosen)),
        DatasetFormat::Tsv => Ok(table::rows(text(file)?, '\t', columns, chosen)),
        DatasetFormat::Parquet if gzipped => {
            // Parquet is read from its end, which a stream cannot do.
            let mut plain = tempfile::tempfile()?;
            io::copy(&mut MultiGzDecoder::new(file), &mut plain)?;
            parquet::rows(plain)
        }
        DatasetFormat::Parquet => parquet::rows(file.into_inner()),
    }
}

fn text_of(bytes: Vec<u8>) -> Result<String, String> {
    String::from_utf8(bytes).map_err(|_| "this is not UTF-8 text; save the file as UTF-8".into())
}

fn too_long(limit: usize) -> String {
    format!("the row is over the limit of {} MiB", limit >> 20)
}

fn unreadable(error: io::Error) -> String {
    format!("the rest cannot be read: {error}")
}

pub(super) fn only(line: usize, problem: String) -> Rows {
    Box::new(std::iter::once((line, Err(problem))))
}
