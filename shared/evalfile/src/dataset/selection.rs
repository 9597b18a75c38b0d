//! The rows that a `dataset` stands for: those of its files in order, less what `filter` and `sample` leave out.

use std::collections::{BinaryHeap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

use serde_json::{Value, json};

use super::{Finder, Origin, Problem, Renderer, Row, Source, read, stable_hash};
use crate::spec::{Dataset, DatasetFormat, Selection};
use crate::template::Context;

/// A row with its position from 1 among all the rows, which no filter changes.
pub(crate) type Placed = (Origin, Result<(u64, Row), Problem>);

/// Can be gone through any number of times.
pub(crate) struct Rows {
    key: Vec<&'static str>,
    files: Vec<(Rc<Source>, PathBuf, DatasetFormat)>,
    inline: Rc<Source>,
    selection: Selection,
}

impl Rows {
    /// `key` is where `dataset` stands in the eval. With no `finder`, only rows written in place are allowed.
    pub fn open(
        dataset: Dataset,
        key: &[&'static str],
        renderer: &Renderer,
        mut finder: Option<&mut Finder>,
    ) -> Result<Self, Problem> {
        let rows_key = [key, if matches!(dataset, Dataset::Selection(_)) { &["rows"] } else { &[] }].concat();
        let selection = Selection::from(dataset);
        if selection.path.is_some() == selection.rows.is_some() {
            return Err(Problem::at(key, "give either `path` or `rows`"));
        } else if selection.seed.is_some() && selection.sample.is_none() {
            return Err(Problem::at(key, "`seed` does nothing without `sample`"));
        }
        let context = Context::new(&json!({ "params": renderer.params }));
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        for template in selection.path.iter().flat_map(|paths| paths.all()) {
            let path = renderer.templates.render(template, &context).map_err(|error| Problem::at(key, error))?;
            let refuse = |problem: Problem| problem.with_file(key, &path);
            let finder = finder.as_mut().ok_or_else(|| refuse("a server reads no path; send the rows".into()))?;
            for (name, file) in finder.find(&path).map_err(refuse)? {
                // Two paths may lead to one file, whose rows must still count once.
                if !seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
                    continue;
                }
                let format = selection.format.map_or_else(|| read::format_of(&name), Ok);
                let format = format.map_err(|cause| Problem::at(key, format!("`{name}`: {cause}")))?;
                let source = if format == DatasetFormat::Parquet { Source::Binary(name) } else { Source::Text(name) };
                files.push((Rc::new(source), file, format));
            }
        }
        let has_table = files.iter().any(|(.., format)| matches!(format, DatasetFormat::Csv | DatasetFormat::Tsv));
        if !has_table && (selection.columns.is_some() || selection.quotes.is_some()) {
            return Err(Problem::at(key, "`columns` and `quotes` are only for CSV and TSV files"));
        } else if selection.columns.as_ref().is_some_and(|names| names.iter().all(String::is_empty)) {
            return Err(Problem::at(key, "`columns` needs at least one name"));
        }
        Ok(Self { key: key.to_vec(), files, inline: Rc::new(Source::Inline(rows_key)), selection })
    }

    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    pub fn file_names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().filter_map(|(source, ..)| match &**source {
            Source::Text(name) | Source::Binary(name) => Some(name.as_str()),
            Source::Inline(_) => None,
        })
    }

    /// In the files' own order. Rows that cannot be read are never left out.
    pub fn selected<'a>(&'a self, renderer: &'a Renderer) -> impl Iterator<Item = Placed> + 'a {
        let seed = self.selection.seed.unwrap_or(0).to_le_bytes();
        let rank = move |position: u64| stable_hash([&seed[..], &position.to_le_bytes()]);
        // The rows with the lowest random ranks are drawn. Finding the highest of those first keeps no row in memory.
        let highest = self.selection.sample.map(|count| {
            let mut drawn = BinaryHeap::new();
            for (position, _) in self.filtered(renderer).filter_map(|(_, row)| row.ok()) {
                drawn.push(rank(position));
                if drawn.len() > count {
                    drawn.pop();
                }
            }
            drawn.pop()
        });
        self.filtered(renderer).filter(move |(_, row)| match (row, highest) {
            (Ok((position, _)), Some(highest)) => Some(rank(*position)) <= highest,
            _ => true,
        })
    }

    /// Whether chosen or not.
    pub fn readable<'a>(&'a self, renderer: &'a Renderer) -> impl Iterator<Item = Row> + 'a {
        self.all(renderer).filter_map(|(_, row)| renderer.normalise(row.ok()?).ok())
    }

    fn filtered<'a>(&'a self, renderer: &'a Renderer) -> impl Iterator<Item = Placed> + 'a {
        (1..).zip(self.all(renderer)).filter_map(|(position, (origin, row))| {
            let kept = row.and_then(|row| renderer.normalise(row)).map_err(Problem::from).and_then(|row| {
                let Some(filter) = &self.selection.filter else { return Ok(Some((position, row))) };
                match renderer.templates.holds(filter, &Context::new(&renderer.context(&row))) {
                    Ok(holds) => Ok(holds.then_some((position, row))),
                    Err(error) => Err(Problem::at(&[&self.key[..], &["filter"]].concat(), error)),
                }
            });
            Some((origin, kept.transpose()?))
        })
    }

    fn all<'a>(&'a self, renderer: &'a Renderer) -> impl Iterator<Item = (Origin, Result<Row, String>)> + 'a {
        let from = |source: &'a Rc<Source>| move |(number, row)| (Origin { source: Rc::clone(source), number }, row);
        let of_files = self.files.iter().flat_map(move |(source, path, format)| {
            let rows = read::open(path, *format, &renderer.columns, &self.selection);
            rows.unwrap_or_else(|error| read::only(0, error.to_string())).map(from(source))
        });
        let inline = self.selection.rows.iter().flatten().cloned().map(Row::try_from);
        of_files.chain((1..).zip(inline).map(from(&self.inline)))
    }
}

impl Renderer {
    /// Makes a row read the same whichever format it came in.
    pub fn normalise(&self, mut row: Row) -> Result<Row, String> {
        // A table can hold Inspect's `metadata` only as JSON text.
        for (name, value) in &mut row.fields {
            if name.eq_ignore_ascii_case("metadata")
                && let Some(Ok(metadata)) = value.as_str().map(Row::parse)
            {
                *value = Value::Object(metadata.fields);
            }
        }
        self.columns.add_spellings(&mut row)?;
        Ok(row)
    }
}
