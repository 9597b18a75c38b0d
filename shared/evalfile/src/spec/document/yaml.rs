//! YAML 1.2 with aliases and merge keys, from the parser's events.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use evalq_core::diagnostics::excerpt;
use granit_parser::{Event, Parser, StrInput, Tag};

use super::{Entry, Kind, Node, Number, Unreadable, check_nesting};

/// What anchors and aliases may copy, so that a small file cannot expand into a huge one.
const MAX_COPIED_BYTES: usize = 128 << 20;
const QUOTE_TEMPLATES: &str = "a value that starts with `{{` or `{%` needs quotes around it";

pub(super) fn read(text: &str) -> Result<Node<'_>, Unreadable> {
    let events = Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false });
    let mut reader = Reader { text, events, anchors: HashMap::new(), copied: 0 };
    let mut root = Node { at: 0, kind: Kind::Null };
    while let Some(document) = reader.next(1)? {
        match (&root.kind, &document.kind) {
            (_, Kind::Null) => {}
            (Kind::Null, _) => root = document,
            _ => return Err(Unreadable::new(document.at, "a second document starts here; remove the `---` above")),
        }
    }
    Ok(root)
}

struct Reader<'a> {
    text: &'a str,
    events: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node<'a>>,
    copied: usize,
}

impl<'a> Reader<'a> {
    /// The next event that is a node or ends a run of them, and its offset.
    fn event(&mut self) -> Result<Option<(Event<'a>, usize)>, Unreadable> {
        for next in self.events.by_ref() {
            let (event, span) = next.map_err(|error| {
                let at = error.marker().byte_offset().unwrap_or_default();
                Unreadable::new(at, format!("not valid YAML: {}{}", error.info(), hint(self.text, at)))
            })?;
            match event {
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => break,
                _ if event.is_node() => return Ok(Some((event, span.start.byte_offset().unwrap_or_default()))),
                _ => {}
            }
        }
        Ok(None)
    }

    /// `None` at the end of the list, map or file.
    fn next(&mut self, depth: usize) -> Result<Option<Node<'a>>, Unreadable> {
        let Some((event, at)) = self.event()? else { return Ok(None) };
        // Dropping the tag would turn `run: ! grep x` into its opposite.
        if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema()) {
            let tag = excerpt(&tag.original());
            return Err(Unreadable::new(at, format!("YAML takes `{tag}` for a tag; put the value in quotes")));
        }
        let anchor = event.anchor_id();
        let kind = match event {
            Event::Scalar { value, style, tag, .. } => scalar(value, style.is_plain(), tag.as_deref()),
            Event::SequenceStart { .. } => {
                check_nesting(depth, at)?;
                Kind::list(std::iter::from_fn(|| self.next(depth + 1).transpose()).collect::<Result<_, _>>()?)
            }
            Event::Alias { anchor_id, .. } => {
                let anchored = self.anchors.get(&anchor_id);
                let anchored =
                    anchored.ok_or_else(|| Unreadable::new(at, "an alias cannot stand inside its anchor"))?;
                copy(anchored, depth, at, &mut self.copied)?.kind
            }
            _ => self.map(depth, at)?,
        };
        let node = Node { at, kind };
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, copy(&node, depth, at, &mut self.copied)?);
        }
        Ok(Some(node))
    }

    fn map(&mut self, depth: usize, start: usize) -> Result<Kind<'a>, Unreadable> {
        check_nesting(depth, start)?;
        let (mut entries, mut merged) = (Vec::new(), None);
        while let Some(Node { at, kind }) = self.next(depth + 1)? {
            let key = match kind {
                Kind::Text(key) | Kind::Bool(key) | Kind::Number(key) => key,
                Kind::Null => "null".into(),
                Kind::List(_) | Kind::Map(_) => {
                    return Err(Unreadable::new(start, format!("a key must be text; {QUOTE_TEMPLATES}")));
                }
            };
            let value = Node { at, kind: self.next(depth + 1)?.map_or(Kind::Null, |value| value.kind) };
            let is_merge = key == "<<" && self.text.get(at..).is_some_and(|typed| typed.starts_with('<'));
            if !is_merge {
                entries.push((key, value));
            } else if merged.replace(value).is_some() {
                return Err(Unreadable::new(at, "`<<` is given twice; write `<<: [*first, *second]`"));
            }
        }
        if let Some(merged) = merged {
            merge(merged, &mut entries)?;
        }
        Ok(Kind::map(entries))
    }
}

fn scalar<'a>(typed: Cow<'a, str>, is_plain: bool, tag: Option<&Tag>) -> Kind<'a> {
    match typed.as_ref() {
        _ if tag.map_or(!is_plain, |tag| tag.is_yaml_core_schema_tag("str")) => Kind::Text(typed),
        "" | "~" | "null" | "Null" | "NULL" => Kind::Null,
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => Kind::Bool(typed),
        text if Number::read(text).is_some() => Kind::Number(typed),
        _ => Kind::Text(typed),
    }
}

/// A map's own keys win, then those of the earlier source.
fn merge<'a>(merged: Node<'a>, entries: &mut Vec<Entry<'a>>) -> Result<(), Unreadable> {
    let sources = if let Kind::List(sources) = merged.kind { sources } else { vec![merged] };
    let mut taken: HashSet<_> = entries.iter().map(|(key, _)| key.clone()).collect();
    for source in sources {
        let Kind::Map(mut more) = source.kind else {
            return Err(Unreadable::new(source.at, "`<<` takes a map or a list of maps, such as `<<: *defaults`"));
        };
        more.retain(|(key, _)| !taken.contains(key));
        taken.extend(more.iter().map(|(key, _)| key.clone()));
        entries.append(&mut more);
    }
    Ok(())
}

fn copy<'a>(node: &Node<'a>, depth: usize, at: usize, copied: &mut usize) -> Result<Node<'a>, Unreadable> {
    let (bytes, height) = measure(node);
    check_nesting(depth + height - 1, at)?;
    *copied += bytes;
    if *copied > MAX_COPIED_BYTES {
        return Err(Unreadable::new(at, format!("aliases may copy at most {} MiB", MAX_COPIED_BYTES >> 20)));
    }
    Ok(node.clone())
}

/// The bytes that a node takes, and how many lists and maps deep it is.
fn measure(node: &Node<'_>) -> (usize, usize) {
    let own = size_of::<Entry<'_>>();
    let add = |(bytes, height): (usize, usize), key: &str, child| {
        let (child_bytes, child_height) = measure(child);
        (bytes + key.len() + child_bytes, height.max(child_height + 1))
    };
    match &node.kind {
        Kind::Null => (own, 0),
        Kind::Text(text) | Kind::Bool(text) | Kind::Number(text) => (own + text.len(), 0),
        Kind::List(items) => items.iter().fold((own, 1), |sum, item| add(sum, "", item)),
        Kind::Map(entries) => entries.iter().fold((own, 1), |sum, (key, value)| add(sum, key, value)),
    }
}

/// The likely cause of a syntax error, judged by its line.
fn hint(text: &str, at: usize) -> String {
    let start = text.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    if [": {{", ": {%", "- {{", "- {%"].iter().any(|opening| line.contains(opening)) {
        format!("; {QUOTE_TEMPLATES}")
    } else if text[..start].lines().next_back().into_iter().chain([line]).any(|line| line.contains('\u{a0}')) {
        "; a no-break space stands here or in the line above, so type a plain one".into()
    } else if line.matches(": ").count() > 1 && !line.contains('{') {
        "; a value that holds `: ` needs quotes around it".into()
    } else {
        String::new()
    }
}
