//! Compose's files of variables: `.env` beside the Compose file, and a service's `env_file`.

use indexmap::IndexMap;
use regex::regex;
use serde_json::Value;

use super::compose::Compose;
use super::mounts::within;
use super::section::Section;
use super::task::TaskFolder;

impl TaskFolder<'_> {
    /// A value may refer to those of `known`, and to the lines above it.
    pub fn env_file(&self, file: &str, known: &IndexMap<String, String>) -> IndexMap<String, String> {
        let (text, mut read, mut all) = (self.text(file).unwrap_or_default(), IndexMap::new(), known.clone());
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            let next = statement(rest).ok_or_else(|| "this is not `NAME=VALUE`, or its quote is not closed".to_owned());
            let filled = next.and_then(|(assignment, after)| {
                let filled =
                    assignment.map(|(name, value)| self.variables.interpolate(&value, &all).map(|it| (name, it)));
                Ok((filled.transpose()?, after))
            });
            let (assignment, after) = match filled {
                Ok(filled) => filled,
                Err(why) => {
                    // With no quotation, since a value may be a secret.
                    let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
                    self.diagnostic(file, format!("line {line}: {why}"));
                    break;
                }
            };
            if let Some((name, value)) = assignment {
                all.insert(name.into(), known.get(name).unwrap_or(&value).clone());
                read.insert(name.into(), value);
            }
            rest = after.trim_start();
        }
        read
    }
}

impl Compose<'_, '_> {
    pub fn env_files(&self, service: &mut Section) -> IndexMap<String, String> {
        let entries = match service.take("env_file") {
            Some(Value::Array(entries)) => entries,
            entry => Vec::from_iter(entry),
        };
        let files = entries.iter().filter_map(|entry| {
            let path = entry.as_str().or(entry["path"].as_str()).filter(|_| entry["format"].is_null());
            let file = path.and_then(|path| within(self.folder, &self.fill(service, "env_file", path)?));
            let file = service.checked("env_file", file.ok_or("this must be a file in the task's folder".into()))?;
            (entry["required"] != false || self.task.path(&file).exists()).then_some(file)
        });
        files.flat_map(|file| self.task.env_file(&file, &self.variables)).collect()
    }
}

/// Reads a comment or an assignment as Compose does, and gives the text after it. The value is still to be filled in,
/// so a `$` that stands for itself is doubled.
fn statement(text: &str) -> Option<(Option<(&str, String)>, &str)> {
    let statement = regex!(
        r#"(?xR) ^ (?: \#.* | (?:export[\ \t]+)? (?<name>[\w.-]+) [\ \t]* (?: [=:] [\ \t]*
            (?: "(?<double>(?s:[^"\\]|\\.)*)" | '(?<single>(?s:[^'\\]|\\.)*)' | (?<plain>[^"'\ \t\r\n].*|[\r\n]|$) )
            | [\r\n] | $ ) )"#
    );
    let found = statement.captures(text)?;
    let part = |name| found.name(name).map(|part| part.as_str());
    let assignment = part("name").map(|name| match (part("double"), part("single"), part("plain")) {
        (Some(text), ..) => (name, unescaped(text)),
        (_, Some(text), _) => (name, text.replace(r"\'", "'").replace('$', "$$")),
        (.., Some(text)) => (name, text.split(" #").next().unwrap_or(text).trim_end().into()),
        _ => (name, format!("${{{name}}}")),
    });
    Some((assignment, &text[found.get(0)?.end()..]))
}

fn unescaped(text: &str) -> String {
    const ESCAPES: [(char, &str); 10] = [
        ('a', "\x07"),
        ('b', "\x08"),
        ('f', "\x0c"),
        ('n', "\n"),
        ('r', "\r"),
        ('t', "\t"),
        ('v', "\x0b"),
        ('\\', "\\"),
        ('"', "\""),
        ('$', "$$"),
    ];
    let (mut plain, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('\\') {
        let known = ESCAPES.iter().find_map(|(letter, meaning)| Some((*meaning, after.strip_prefix(*letter)?)));
        let (meaning, after) = known.unwrap_or(("\\", after));
        plain.extend([before, meaning]);
        rest = after;
    }
    plain + rest
}
