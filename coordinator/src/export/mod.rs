//! Writes a run's trials to a file for other programs. Blocking, and one trial at a time.

mod csv;
mod inspect;
mod parquet;
mod table;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::str::FromStr;

use evalq_core::plan::Plan;
use evalq_core::report::RunStatus;
use evalq_core::trial::TrialRecord;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::inspect::Hosted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    Csv,
    Parquet,
    /// Inspect AI's `.eval` log.
    Inspect,
}

impl ExportFormat {
    /// Without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Parquet => "parquet",
            Self::Inspect => "eval",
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
            _ => Err(format!("`{text}` is none of: csv, parquet, inspect")),
        }
    }
}

/// `trials` come in trial order. The tables have a column for each score in `run`. `out` need not be seekable.
pub fn export(
    format: ExportFormat,
    run: &RunStatus,
    plan: &Plan,
    hosted: Option<Hosted>,
    trials: impl Iterator<Item = io::Result<TrialRecord>>,
    out: File,
) -> io::Result<()> {
    match format {
        ExportFormat::Csv => csv::write(run, trials, out),
        ExportFormat::Parquet => parquet::write(run, trials, out),
        ExportFormat::Inspect => inspect::write(run, plan, hosted, trials, out),
    }
}
