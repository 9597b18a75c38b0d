//! TOML, from the `toml` crate's spanned document.

use evalq_core::diagnostics::{Diagnostic, excerpt};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{GIVEN_TWICE, Kind, MAX_DIAGNOSTICS, Node, Unreadable, check_nesting};
use crate::spec::source::Source;

/// Reading on after an error keeps every later one, which for a large file of anything else would fill the memory.
const MAX_RECOVERED_BYTES: usize = 1 << 20;

pub(super) fn read<'a>(source: &'a Source, diagnostics: &mut Vec<Diagnostic>) -> Result<Node<'a>, Unreadable> {
    let (table, errors) = if source.text.len() <= MAX_RECOVERED_BYTES {
        DeTable::parse_recoverable(&source.text)
    } else {
        match DeTable::parse(&source.text) {
            Ok(table) => (table, Vec::new()),
            Err(error) => return Err(unreadable(&source.text, &error)),
        }
    };
    for error in errors {
        let span = error.span().unwrap_or_default();
        if error.message() != "duplicate key" {
            return Err(unreadable(&source.text, &error));
        }
        if diagnostics.len() <= MAX_DIAGNOSTICS {
            let key = source.text.get(span.clone()).unwrap_or_default().trim_matches(['"', '\'']);
            diagnostics.push(source.diagnostic(span.start, &[key], GIVEN_TWICE));
        }
    }
    node(&source.text, Spanned::new(0..0, DeValue::Table(table.into_inner())), 1)
}

fn unreadable(text: &str, error: &toml::de::Error) -> Unreadable {
    let span = error.span().unwrap_or_default();
    let typed = text.get(span.clone()).filter(|typed| !typed.trim().is_empty());
    let typed = typed.map(|typed| format!(", at `{}`", excerpt(typed))).unwrap_or_default();
    Unreadable::new(span.start, format!("not valid TOML: {}{typed}", error.message()))
}

fn node<'a>(text: &'a str, value: Spanned<DeValue<'a>>, depth: usize) -> Result<Node<'a>, Unreadable> {
    let at = value.span().start;
    let typed = text.get(value.span()).unwrap_or_default().into();
    let kind = match value.into_inner() {
        DeValue::String(text) => Kind::Text(text),
        DeValue::Datetime(_) => Kind::Text(typed),
        DeValue::Boolean(_) => Kind::Bool(typed),
        DeValue::Integer(_) | DeValue::Float(_) => Kind::Number(typed),
        DeValue::Array(items) => {
            check_nesting(depth, at)?;
            Kind::list(items.into_iter().map(|item| node(text, item, depth + 1)).collect::<Result<_, _>>()?)
        }
        DeValue::Table(table) => {
            check_nesting(depth, at)?;
            let entries = table.into_iter().map(|(key, value)| {
                let value = Node { at: key.span().start, ..node(text, value, depth + 1)? };
                Ok((key.into_inner(), value))
            });
            Kind::map(entries.collect::<Result<_, _>>()?)
        }
    };
    Ok(Node { at, kind })
}
