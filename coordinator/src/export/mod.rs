//! Writes a run's trials to a file for other programs. Blocking, and one trial at a time.

mod atif;
mod csv;
mod grid;
mod inspect;
mod parquet;
mod row_columns;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::str::FromStr;

use evalq_core::plan::Plan;
use evalq_core::report::RunStatus;
use evalq_core::trial::LoggedTrial;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::grid::GridFormat;
pub use self::inspect::InspectTaskLog;
pub use self::row_columns::RowColumns;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    Csv,
    Parquet,
    /// Inspect AI's `.eval` log.
    Inspect,
    /// A tar of Harbor's trajectories.
    Atif,
}

impl ExportFormat {
    /// Without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Parquet => "parquet",
            Self::Inspect => "eval",
            Self::Atif => "tar",
        }
    }
}

impl FromStr for ExportFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "csv" => Ok(Self::Csv),
            "parquet" => Ok(Self::Parquet),
            "inspect" | "eval" => Ok(Self::Inspect),
            "atif" => Ok(Self::Atif),
            _ => Err(format!("`{text}` is none of: csv, parquet, inspect, atif")),
        }
    }
}

/// `trials` come in trial order. The tables have a column for each score in `run`.
pub fn export(
    format: ExportFormat,
    run: &RunStatus,
    plan: &Plan,
    hosted: Option<InspectTaskLog>,
    rows: &RowColumns,
    trials: impl Iterator<Item = io::Result<LoggedTrial>>,
    out: impl Write + Send,
) -> io::Result<()> {
    let record = |trial: io::Result<LoggedTrial>| trial.map(|trial| trial.record);
    match format {
        ExportFormat::Csv => csv::write(&table::columns(run, plan, rows), trials.map(record), out),
        ExportFormat::Parquet => parquet::write(run, table::columns(run, plan, rows), trials.map(record), out),
        ExportFormat::Inspect => inspect::write(run, plan, hosted, trials, out),
        ExportFormat::Atif => atif::write(run, plan, trials, out),
    }
}
