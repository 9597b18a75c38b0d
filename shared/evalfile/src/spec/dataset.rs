//! The eval file's `dataset`, `choices`, `shuffle` and `fewshot`.

use evalq_core::plan::{Expression, Template};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A path, a list of rows, or a map that says which rows of which files.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Dataset {
    Path(Template),
    Rows(Vec<Value>),
    Selection(Selection),
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// A file, a glob or an `hf://datasets/…` path, or a list of them.
    pub path: Option<Paths>,
    /// Rows written in place, instead of `path`.
    pub rows: Option<Vec<Value>>,
    /// The default goes by each file's extension.
    pub format: Option<DatasetFormat>,
    /// Names the columns of a table that has no header. An empty name skips its column.
    pub columns: Option<Vec<String>>,
    /// Whether a table puts quotes around cells. With `false`, a quote is text like any other.
    pub quotes: Option<bool>,
    /// Keeps the rows for which this is true.
    pub filter: Option<Expression>,
    /// Keeps this many rows, drawn at random after `filter`.
    pub sample: Option<usize>,
    /// For `sample`. The default is 0.
    pub seed: Option<u64>,
}

impl From<Dataset> for Selection {
    fn from(dataset: Dataset) -> Self {
        match dataset {
            Dataset::Path(path) => Self { path: Some(Paths::One(path)), ..Self::default() },
            Dataset::Rows(rows) => Self { rows: Some(rows), ..Self::default() },
            Dataset::Selection(selection) => selection,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Paths {
    One(Template),
    Many(Vec<Template>),
}

impl Paths {
    pub fn all(&self) -> &[Template] {
        match self {
            Self::One(path) => std::slice::from_ref(path),
            Self::Many(paths) => paths,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DatasetFormat {
    Jsonl,
    Json,
    Csv,
    Tsv,
    Parquet,
}

/// The options of a multiple-choice question, alone or with settings.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Choices {
    /// `true` letters the row's `choices`, and `false` leaves them alone.
    FromRow(bool),
    /// A template or expression that gives the list.
    From(Template),
    /// A template for each option.
    Each(Vec<Value>),
    Detailed(ChoiceSettings),
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChoiceSettings {
    /// A template that gives the list, or a template for each option. The default is the row's `choices`.
    pub options: Option<Value>,
    /// How the target names the right option. Needed where it could be read in two ways.
    pub target: Option<TargetForm>,
    /// Replaces the sentence that asks for an `ANSWER:` line.
    pub instruction: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TargetForm {
    Letter,
    /// The option's position, from 0.
    Index,
    /// The option's position, from 1.
    Number,
    /// What the row calls the option. If it has no labels, a letter or a position from 1, as in ARC.
    Label,
    /// The option itself.
    Text,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Shuffle {
    On(bool),
    Seed(u64),
}

impl Shuffle {
    /// `None` when the options keep their order.
    pub fn seed(self) -> Option<u64> {
        match self {
            Self::On(on) => on.then_some(0),
            Self::Seed(seed) => Some(seed),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Fewshot {
    /// So many of the dataset's own first rows.
    Count(usize),
    /// Every row of this file.
    Path(Template),
    Rows(Vec<Value>),
    Detailed(Box<FewshotSettings>),
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FewshotSettings {
    /// Where the examples come from. The default is the eval's own dataset.
    pub dataset: Option<Dataset>,
    /// The default is every row of `dataset`.
    pub count: Option<usize>,
    /// The reply that each example shows. The default is its target.
    pub answer: Option<Template>,
}

impl From<Fewshot> for FewshotSettings {
    fn from(fewshot: Fewshot) -> Self {
        match fewshot {
            Fewshot::Count(count) => Self { count: Some(count), ..Self::default() },
            Fewshot::Path(path) => Self { dataset: Some(Dataset::Path(path)), ..Self::default() },
            Fewshot::Rows(rows) => Self { dataset: Some(Dataset::Rows(rows)), ..Self::default() },
            Fewshot::Detailed(settings) => *settings,
        }
    }
}
