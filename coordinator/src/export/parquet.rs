//! Parquet with typed columns, written one bounded row group at a time.

use std::io;
use std::sync::Arc;

use evalq_core::report::RunStatus;
use evalq_core::trial::TrialRecord;
use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical, ZstdLevel};
use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

use super::table::{Cell, Column, detail_columns};

/// A row group is written once it holds this much memory.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// The key of the file's metadata that holds the run's summary, as JSON.
const RUN_KEY: &str = "evalq.run";

pub fn write(
    run: &RunStatus,
    columns: Vec<Column>,
    trials: impl Iterator<Item = io::Result<TrialRecord>>,
    out: impl io::Write + Send,
) -> io::Result<()> {
    let columns: Vec<_> = columns.into_iter().chain(detail_columns(run)).collect();
    let fields = columns.iter().map(field).collect::<Result<_>>()?;
    let schema = Type::group_type_builder("trial").with_fields(fields).build()?;
    let properties = WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build();
    let mut out = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;
    out.append_key_value_metadata(KeyValue::new(RUN_KEY.into(), serde_json::to_string(run)?));

    let mut trials = trials.peekable();
    while trials.peek().is_some() {
        let mut chunks: Vec<_> = columns.iter().map(|column| Chunk::new(&column.cell)).collect();
        let mut bytes = 0;
        while bytes < ROW_GROUP_BYTES
            && let Some(trial) = trials.next().transpose()?
        {
            bytes += chunks.iter_mut().map(|chunk| chunk.push(&trial)).sum::<usize>();
        }
        let mut group = out.next_row_group()?;
        for chunk in chunks {
            if let Some(column) = group.next_column()? {
                chunk.write(column)?;
            }
        }
        group.close()?;
    }
    out.close()?;
    Ok(())
}

fn field(column: &Column) -> Result<Arc<Type>> {
    let (physical, logical) = match column.cell {
        Cell::Text(_) => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
        Cell::Whole(_) => (Physical::INT64, None),
        Cell::Number(_) => (Physical::DOUBLE, None),
    };
    let field = Type::primitive_type_builder(&column.name, physical).with_logical_type(logical);
    field.with_repetition(Repetition::OPTIONAL).build().map(Arc::new)
}

/// One column of a row group. Only the list for its type is used.
struct Chunk<'a> {
    cell: &'a Cell,
    /// 1 for each row that has a value, and 0 for a null.
    present: Vec<i16>,
    texts: Vec<ByteArray>,
    wholes: Vec<i64>,
    numbers: Vec<f64>,
}

impl<'a> Chunk<'a> {
    fn new(cell: &'a Cell) -> Self {
        Self { cell, present: Vec::new(), texts: Vec::new(), wholes: Vec::new(), numbers: Vec::new() }
    }

    /// Returns about how much memory the cell takes.
    fn push(&mut self, trial: &TrialRecord) -> usize {
        let mut bytes = size_of::<ByteArray>();
        let pushed = match self.cell {
            Cell::Text(read) => read(trial).map(|text| {
                bytes += text.len();
                self.texts.push(text.into_owned().into_bytes().into());
            }),
            Cell::Whole(read) => read(trial).map(|whole| self.wholes.push(whole)),
            Cell::Number(read) => read(trial).map(|number| self.numbers.push(number)),
        };
        self.present.push(pushed.is_some().into());
        bytes
    }

    fn write(self, mut out: SerializedColumnWriter) -> Result<()> {
        let present = Some(self.present.as_slice());
        match self.cell {
            Cell::Text(_) => out.typed::<ByteArrayType>().write_batch(&self.texts, present, None),
            Cell::Whole(_) => out.typed::<Int64Type>().write_batch(&self.wholes, present, None),
            Cell::Number(_) => out.typed::<DoubleType>().write_batch(&self.numbers, present, None),
        }?;
        out.close()
    }
}
