//! How one part of a sample, such as its target, is had from a row.

use evalq_core::diagnostics::excerpt;
use evalq_core::sample::Target;
use serde::Serialize;
use serde_json::{Map, Value};

use super::columns::{self, Columns};
use super::{Problem, Row};
use crate::spec::{Dataset, Eval};
use crate::template::{Context, Templates, is_template, mentions, sole_expression};
use crate::text::is_in_word;

/// What all the rows of one eval are rendered with.
pub(crate) struct Renderer {
    pub templates: Templates,
    pub params: Map<String, Value>,
    pub(super) columns: Columns,
}

impl Renderer {
    /// `eval` has had its dataset taken out, since rows are data and refer to nothing.
    pub fn new(eval: &Eval, dataset: Option<&Dataset>) -> Self {
        let filter = match dataset {
            Some(Dataset::Selection(selection)) => selection.filter.as_ref(),
            _ => None,
        };
        let columns = Columns::of(&serde_json::json!([eval, filter]));
        Self { templates: Templates::default(), params: eval.params.clone(), columns }
    }

    pub(super) fn context<'a>(&'a self, row: &'a Row) -> SampleContext<'a> {
        let (sample_id, target, epoch) = Default::default();
        SampleContext { renderer: self, source: row, row: &row.fields, params: &self.params, sample_id, target, epoch }
    }
}

/// The part of the TaskState that exists while a sample is being made.
#[derive(Serialize)]
pub(super) struct SampleContext<'a> {
    #[serde(skip)]
    renderer: &'a Renderer,
    #[serde(skip)]
    source: &'a Row,
    row: &'a Map<String, Value>,
    params: &'a Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<&'a Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<u32>,
}

impl<'a> SampleContext<'a> {
    pub fn with(self, sample_id: &'a str, target: &'a Target) -> Self {
        Self { sample_id: Some(sample_id), target: Some(target), ..self }
    }
}

pub(super) struct Field {
    key: &'static str,
    /// With none, the field is the column of the key's name.
    template: Option<Value>,
    /// The column that the template is no more than. It is read directly, which is quick and keeps `1.50` as written.
    column: Option<String>,
}

impl Field {
    pub fn new(key: &'static str, template: Option<Value>) -> Self {
        let text = template.as_ref().and_then(Value::as_str).filter(|text| text.trim() == *text);
        let column = text.and_then(sole_expression).and_then(|expression| expression.trim().strip_prefix("row."));
        let column = column.filter(|name| name.chars().all(is_in_word));
        Self { key, column: column.map(str::to_owned), template }
    }

    /// For a key that takes an expression with or without its braces.
    pub fn of_expression(key: &'static str, template: Option<Value>) -> Self {
        let braced = |template| match template {
            Value::String(text) if !is_template(&text) => format!("{{{{ {text} }}}}").into(),
            other => other,
        };
        Self::new(key, template.map(braced))
    }

    /// `None` when there is no template and the row has no such column.
    pub fn value(&self, context: &SampleContext) -> Result<Option<Value>, Problem> {
        let Row { fields, as_written, .. } = context.source;
        let read = |column: &String| as_written.get(column).or_else(|| fields.get(column)).cloned();
        let Some(template) = &self.template else {
            return Ok(columns::find(fields, self.key)?.and_then(|(column, _)| read(column)));
        };
        if let Some(value) = self.column.as_ref().and_then(read) {
            return Ok(Some(value));
        }
        if let Some(column) = template.as_str().and_then(|text| column_meant_by(text, fields)) {
            let is_word = column.chars().all(is_in_word);
            let column = excerpt(column);
            let code = if is_word { format!("row.{column}") } else { format!("row['{column}']") };
            let cause = format!("this is the same text for every row; to read the column, write \"{{{{ {code} }}}}\"");
            return Err(Problem::at(&[self.key], cause));
        }
        let rendered = context.renderer.templates.render_value(template, &Context::new(context));
        rendered.map(Some).map_err(|error| Problem::at(&[self.key], error))
    }

    /// Whether the value is the row's own, and the eval does not say that it is text.
    pub fn is_raw_cell(&self) -> bool {
        let is_found = |code: &str| !mentions(code, &["string", "tojson"]);
        self.template.as_ref().is_none_or(|template| template.as_str().and_then(sole_expression).is_some_and(is_found))
    }

    pub fn reads(&self, column: &str) -> bool {
        self.template.as_ref().is_some_and(|template| Columns::of(template).includes(column))
    }
}

/// The column that plain text such as `answer`, `row.answer`, `Solve {question}` or `Solve $question` was meant to
/// read.
fn column_meant_by<'a>(text: &str, fields: &'a Map<String, Value>) -> Option<&'a String> {
    if is_template(text) {
        return None;
    }
    let braced = text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let marked = ["$", "%("].into_iter().flat_map(|mark| text.split(mark).skip(1));
    let marked = marked.filter_map(|rest| rest.split(|letter| !is_in_word(letter)).next());
    let column_in = |name: &str| {
        let name = match name.trim().strip_prefix("row.") {
            Some(path) => path.split(['.', '[', '|', ' ']).next()?,
            // `target: A` is a letter, even beside the columns `A` to `D`.
            None => Some(name.trim()).filter(|name| name.len() > 1)?,
        };
        Some(columns::find(fields, name).ok()??.0)
    };
    [text].into_iter().chain(braced).chain(marked).find_map(column_in)
}

/// Null is no text, and a list or map is its JSON.
pub(crate) fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
