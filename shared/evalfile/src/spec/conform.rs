//! Turns a document into a `Value` of the right shape. What does not fit is reported and left out, so that the checks
//! of sense can still run on the rest.

use std::collections::HashMap;
use std::fmt::Display;

use evalq_core::diagnostics::{excerpt, nearest, suggest};
use serde_json::{Map, Value};

use super::collector::Collector;
use super::document::{Entry, Format, GIVEN_TWICE, Kind, Node};
use super::shape::{Fields, List, Shape};
use super::source::Source;
use super::{GENERATE_KEYS, scalars};

/// What other programs call some of our keys.
const SYNONYMS: [(&str, &str); 8] = [
    ("prompt", "input"),
    ("question", "input"),
    ("answer", "target"),
    ("expected", "target"),
    ("metrics", "scorers"),
    ("parameters", "schema"),
    ("command", "run"),
    ("cmd", "run"),
];

pub(super) struct Conformer<'a> {
    pub source: &'a Source,
    pub format: Format,
    pub collector: &'a mut Collector,
    pub path: Vec<String>,
}

impl Conformer<'_> {
    /// Takes the node apart as it goes, so that a large file is not held twice.
    pub fn value(&mut self, Node { at, kind }: Node<'_>, shape: &Shape) -> Option<Value> {
        let value = match (kind, &shape.list) {
            (kind, _) if shape.anything => return self.anything(Node { at, kind }, shape),
            (Kind::List(items), Some(list)) if list.length.is_none_or(|length| length == items.len()) => {
                return self.list(items, list);
            }
            (Kind::Map(entries), _) if !shape.maps.is_empty() => return self.map(at, entries, shape),
            (kind, _) => scalars::shaped(&kind, shape),
        };
        self.accept(at, value)
    }

    fn anything(&mut self, Node { at, kind }: Node<'_>, shape: &Shape) -> Option<Value> {
        let value = match kind {
            Kind::Null => Ok(Value::Null),
            Kind::Text(text) => Ok(text.into_owned().into()),
            Kind::Bool(typed) => Ok(scalars::free_boolean(&typed, &self.path)),
            Kind::Number(typed) => scalars::free_number(&typed, self.format, &self.path),
            Kind::List(items) => {
                let item = |(index, item): (usize, _)| self.under(index.to_string(), |this| this.value(item, shape)).1;
                Ok(items.into_iter().enumerate().map(item).map(Option::unwrap_or_default).collect())
            }
            Kind::Map(entries) => {
                let mut map = Map::with_capacity(entries.len());
                for (key, node) in self.distinct(entries) {
                    let (key, value) = self.under(key.into_owned(), |this| this.value(node, shape));
                    map.extend(value.map(|value| (key, value)));
                }
                Ok(map.into())
            }
        };
        self.accept(at, value)
    }

    fn list(&mut self, items: Vec<Node<'_>>, list: &List) -> Option<Value> {
        let mut values = Vec::with_capacity(items.len());
        for (index, item) in items.into_iter().enumerate() {
            let (_, value) = self.under(index.to_string(), |this| this.value(item, &list.item));
            values.push(value.or_else(|| placeholder(&list.item)));
        }
        // Leaving out one item would give the later ones the wrong places.
        values.into_iter().collect::<Option<Value>>().or_else(|| self.mark_invalid())
    }

    fn map(&mut self, at: usize, entries: Vec<Entry<'_>>, shape: &Shape) -> Option<Value> {
        let entries = self.distinct(entries);
        let fields = self.fields_for(at, &entries, shape)?;
        let mut map = Map::new();
        for (key, mut node) in entries {
            let own = match (fields.named.get(key.as_ref()), fields.others.as_deref(), &node.kind) {
                (Some(_), _, Kind::Null) => continue,
                (Some(own), ..) => own,
                (None, Some(own), Kind::Null) if !own.anything => {
                    node.kind = if own.text.is_some() { Kind::Text("".into()) } else { Kind::Map(Vec::new()) };
                    own
                }
                (None, Some(own), _) => own,
                // Editors find a JSON file's schema by this key.
                (None, None, _) if key == "$schema" && self.path.is_empty() => continue,
                (None, None, _) => {
                    self.unknown(&key, node.at, fields, shape);
                    continue;
                }
            };
            let (key, value) = self.under(key.into_owned(), |this| this.value(node, own));
            map.extend(value.map(|value| (key, value)));
        }
        for key in &fields.required {
            if let (false, Some(own)) = (map.contains_key(key), fields.named.get(key)) {
                self.under(key.clone(), |this| {
                    this.missing(at, format!("this key is needed, and takes {}", own.describe()))
                });
                map.insert(key.clone(), placeholder(own).or_else(|| self.mark_invalid())?);
            }
        }
        Some(map.into())
    }

    /// Of several alternatives, the one that `type` names, or else the one that knows the most keys.
    fn fields_for<'s>(&mut self, at: usize, entries: &[Entry<'_>], shape: &'s Shape) -> Option<&'s Fields> {
        let tags: Vec<_> = shape.maps.iter().filter_map(Fields::tag).collect();
        if tags.len() < 2 {
            let known = |fields: &&Fields| entries.iter().filter(|(key, _)| fields.named.contains_key(&**key)).count();
            return shape.maps.iter().rev().max_by_key(known);
        }
        let (at, message) = match entries.iter().find(|(key, _)| key == "type").map(|(_, node)| node) {
            Some(Node { at, kind: Kind::Text(tag) }) => {
                if let Some(fields) = shape.maps.iter().find(|fields| fields.tag() == Some(tag)) {
                    return Some(fields);
                }
                (*at, format!("`{}` is not a known type{}", excerpt(tag), suggest(tag, tags)))
            }
            node => (node.map_or(at, |node| node.at), format!("a type is needed{}", suggest("", tags))),
        };
        self.under("type".into(), |this| this.report(at, message));
        self.mark_invalid()
    }

    fn unknown(&mut self, key: &str, at: usize, fields: &Fields, shape: &Shape) {
        let names = || fields.named.keys().map(String::as_str);
        let ours = SYNONYMS.iter().find(|(theirs, ours)| *theirs == key && fields.named.contains_key(*ours));
        let meant = ours.map_or(key, |(_, ours)| ours);
        let owner = shape.maps.iter().find(|other| other.named.contains_key(key)).and_then(Fields::tag);
        let Self { source, collector, path, .. } = self;
        collector.add(|| {
            let message = match (fields.tag(), owner) {
                (Some(tag), Some(owner)) => format!("this key goes with `type: {owner}`, not with `type: {tag}`"),
                _ if fields.named.contains_key("generate") && GENERATE_KEYS.contains(&key) => {
                    format!("unknown key; did you mean `generate: {{{key}: …}}`?")
                }
                _ => format!("unknown key{}", suggest(meant, names())),
            };
            source.diagnostic(at, &[path.as_slice(), &[key.to_owned()]].concat(), message)
        });
        // The key that was meant is then not reported as missing too.
        if let Some(meant) = nearest(meant, names()) {
            self.collector.suppress_missing([self.path.as_slice(), &[meant.to_owned()]].concat());
        }
    }

    /// Keeps the first of equal keys.
    fn distinct<'n>(&mut self, mut entries: Vec<Entry<'n>>) -> Vec<Entry<'n>> {
        let mut first = HashMap::with_capacity(entries.len());
        let repeats: Vec<_> = (entries.iter().enumerate())
            .map(|(index, (key, node))| {
                Some(*first.entry(key).or_insert((index, node.at))).filter(|(n, _)| *n != index)
            })
            .collect();
        let mut repeats = repeats.into_iter();
        entries.retain(|(key, node)| {
            let Some((_, first)) = repeats.next().flatten() else { return true };
            let Self { source, collector, path, .. } = self;
            collector.add(|| {
                let message = format!("{GIVEN_TWICE}, first on line {}", source.line_and_column(first).0);
                source.diagnostic(node.at, &[path.as_slice(), &[key.to_string()]].concat(), message)
            });
            false
        });
        entries
    }

    /// Does `work` one step further down, and gives the step back.
    fn under<T>(&mut self, step: String, work: impl FnOnce(&mut Self) -> T) -> (String, T) {
        self.path.push(step);
        let result = work(self);
        (self.path.pop().unwrap_or_default(), result)
    }

    fn accept(&mut self, at: usize, value: Result<Value, String>) -> Option<Value> {
        value.map_err(|message| self.report(at, message)).ok().or_else(|| self.mark_invalid())
    }

    fn missing(&mut self, at: usize, message: String) {
        if !self.collector.is_suppressed(&self.path) {
            self.report(at, message);
        }
        self.collector.mark_invalid(&self.path);
    }

    fn report(&mut self, at: usize, message: impl Display) {
        self.collector.add(|| self.source.diagnostic(at, &self.path, message));
    }

    fn mark_invalid<T>(&mut self) -> Option<T> {
        self.collector.mark_invalid(&self.path);
        None
    }
}

/// Stands in for an invalid value that its neighbours cannot be read without.
fn placeholder(shape: &Shape) -> Option<Value> {
    let number = || shape.number.map(|_| 0.into());
    shape.text.map(|_| "".into()).or_else(number).or(shape.anything.then_some(Value::Null))
}
