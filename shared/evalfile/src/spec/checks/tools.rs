//! The rules for `tools`, in an eval and in a library file.

use std::collections::{HashMap, HashSet};

use evalq_core::diagnostics::{excerpt, suggest};
use evalq_core::plan::{SandboxSpec, ScorerOffer, ScorerSpec, ToolEntry};
use indexmap::IndexMap;
use serde_json::Value;

use super::{Checks, Part};
use crate::json_schema::Schema;
use crate::spec::collector::Key;
use crate::spec::uses::Uses;
use crate::template::{is_template, sole_expression};

const MAX_TOOLS: usize = 1000;
const MAX_KEY_BYTES: usize = 64;
const BUILTINS: [&str; 2] = ["bash", "run_scorer"];
const SOURCE_KEYS: [&str; 7] = ["builtin", "library", "native", "function", "schema", "run", "script"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Builtin,
    Library,
    Native,
    Function,
    Inline,
}

impl Source {
    fn all_of(tool: &ToolEntry) -> Vec<Self> {
        let sources = [
            tool.builtin.is_some().then_some(Self::Builtin),
            tool.library.is_some().then_some(Self::Library),
            tool.native.is_some().then_some(Self::Native),
            tool.function.is_some().then_some(Self::Function),
            ((tool.schema.is_some() && tool.function.is_none()) || tool.run.is_some() || tool.script.is_some())
                .then_some(Self::Inline),
        ];
        sources.into_iter().flatten().collect()
    }

    fn name(self) -> &'static str {
        match self {
            Self::Builtin => "`builtin`",
            Self::Library => "`library`",
            Self::Native => "`native`",
            Self::Function => "`function`",
            Self::Inline => "an inline definition (`schema`, `run` or `script`)",
        }
    }
}

impl Checks<'_> {
    pub(super) fn library(&mut self, tools: &IndexMap<String, ToolEntry>) {
        let top = Key::default();
        if tools.is_empty() && !self.collector.has_dropped_keys(&top.0) {
            self.collector.refuse(&top, "the file holds no tools");
        }
        self.tools(&top, tools);
        for (name, tool) in tools {
            let set = [
                ("builtin", tool.builtin.is_some()),
                ("library", tool.library.is_some()),
                ("function", tool.function.is_some()),
            ];
            self.misplaced(&top.join(name), &set, "the library holds only inline and native tools");
        }
        let mut uses = Uses::default();
        uses.tools(&top, tools);
        self.syntax(uses);
    }

    pub(super) fn tools(&mut self, holder: &Key, tools: &IndexMap<String, ToolEntry>) {
        if tools.len() > MAX_TOOLS {
            return self.collector.refuse(holder, format!("at most {MAX_TOOLS} tools are allowed"));
        }
        for (name, tool) in tools {
            self.tool_name(&holder.join(name), name);
            self.tool(&holder.join(name), tool);
        }
        self.collisions(holder, tools);
    }

    fn tool_name(&mut self, key: &Key, name: &str) {
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if name.trim().is_empty() {
            self.collector.refuse(key, "a tool's key cannot be blank");
        } else if !is_word || name.len() > MAX_KEY_BYTES {
            let message =
                format!("providers accept only a key of up to {MAX_KEY_BYTES} ASCII letters, digits, `_` and `-`");
            self.collector.refuse(key, message);
        } else if name.eq_ignore_ascii_case("submit") {
            self.collector.refuse(key, "evalq adds the `submit` tool itself; give this one another key");
        }
    }

    /// Keys that are only looked up may differ by case, since the library tells them apart.
    fn collisions(&mut self, holder: &Key, tools: &IndexMap<String, ToolEntry>) {
        let is_own =
            |tool| Source::all_of(tool).iter().any(|source| !matches!(source, Source::Library | Source::Native));
        let mut alike = HashMap::<_, Vec<_>>::new();
        for (name, tool) in tools {
            let earlier = alike.entry(name.to_ascii_lowercase()).or_default();
            let own = is_own(tool);
            if let Some((other, _)) = earlier.iter().find(|(_, other_own): &&(&String, bool)| own || *other_own) {
                let message = format!("this key differs from `{}` only by case; rename one of them", excerpt(other));
                self.collector.refuse(&holder.join(name), message);
            }
            earlier.push((name, own));
        }
    }

    fn tool(&mut self, key: &Key, tool: &ToolEntry) {
        match Source::all_of(tool)[..] {
            [] => {
                let message = "a tool needs a source: `builtin`, `library`, `native`, `function`, or `schema` with `run` or `script`";
                self.collector.refuse_missing(key, &SOURCE_KEYS, message);
            }
            [source] => self.source(key, tool, source),
            [first, second, ..] => {
                let message = format!("a tool has one source, and this has {} and {}", first.name(), second.name());
                self.collector.refuse(key, message);
            }
        }
        tool.schema.iter().for_each(|schema| self.tool_schema(&key.join("schema"), schema));
        self.literal(&key.join("user"), tool.user.as_ref());
        for (list, patterns) in [("watch", &tool.watch), ("deny", &tool.deny)] {
            patterns.iter().enumerate().for_each(|(n, pattern)| self.regex(&key.join(list).join(n), pattern));
        }
    }

    fn source(&mut self, key: &Key, tool: &ToolEntry, source: Source) {
        let known = BUILTINS.into_iter().chain(self.extensions.tools.iter().map(String::as_str));
        if let Some(name) = tool.builtin.as_ref().filter(|name| !known.clone().any(|known| known == *name)) {
            let message = format!("`{}` is not a built-in tool{}", excerpt(name), suggest(name, known));
            return self.collector.refuse(&key.join("builtin"), message);
        }
        let of_commands =
            [("timeout", tool.timeout.is_some()), ("user", tool.user.is_some()), ("in", tool.service.is_some())];
        let of_scoring = [
            ("scorers", tool.scorers.is_some()),
            ("default_max_calls", tool.default_max_calls.is_some()),
            ("feedback", tool.feedback.is_some()),
        ];
        if tool.builtin.as_deref() == Some("run_scorer") {
            self.misplaced(key, &of_commands, "this key belongs on the scorer, not on `run_scorer`");
            self.offers(&key.join("scorers"), tool);
        } else {
            self.misplaced(key, &of_scoring, "this key goes only with `builtin: run_scorer`");
        }
        match source {
            Source::Native => {
                let message = "the provider runs a native tool, so evalq cannot apply this key";
                self.misplaced(key, &of_commands, message);
                self.misplaced(
                    key,
                    &[("max_output", tool.max_output.is_some()), ("deny", !tool.deny.is_empty())],
                    message,
                );
                self.literal(&key.join("native"), tool.native.as_ref());
            }
            Source::Inline => {
                self.program(key, tool.run.as_ref(), tool.script.as_ref());
                if tool.schema.is_none() {
                    let message = "an inline tool needs a `schema`; with no arguments it is `{type: object}`";
                    self.collector.refuse_missing(key, &["schema"], message);
                }
            }
            Source::Function => {
                tool.function.iter().for_each(|function| self.function(key, function));
                let set = [("user", tool.user.is_some()), ("in", tool.service.is_some())];
                self.misplaced(key, &set, "a function runs outside the sandbox; pass this to `trial.sandbox.exec`");
            }
            Source::Builtin | Source::Library => {}
        }
        let has_options = !tool.options.is_empty() && !matches!(source, Source::Library | Source::Native);
        let is_deferred = tool.deferred && source != Source::Function;
        self.misplaced(key, &[("deferred", is_deferred)], "this key goes only with `function`");
        self.misplaced(key, &[("options", has_options)], "this key goes only with a native tool");
    }

    fn offers(&mut self, key: &Key, tool: &ToolEntry) {
        if tool.scorers.as_ref().is_some_and(Vec::is_empty) {
            self.collector.refuse(key, "list at least one scorer, or leave this key out to offer them all");
        }
        let mut names = HashSet::new();
        for (n, offered) in tool.scorers.iter().flatten().enumerate() {
            if !names.insert(&offered.name) {
                self.collector
                    .refuse(&key.join(n).join("name"), format!("`{}` is listed twice", excerpt(&offered.name)));
            }
        }
    }

    /// The parts that are templates are judged once they are rendered.
    fn tool_schema(&mut self, key: &Key, schema: &Value) {
        if schema.as_str().and_then(sole_expression).is_some() {
            return;
        }
        if let Err(message) = Schema::compile(&without_templates(schema)) {
            self.collector.refuse(key, message);
        } else if schema["type"].as_str().is_some_and(|kind| kind != "object" && !is_template(kind)) {
            self.collector.refuse(&key.join("type"), "a tool's arguments are a map, so this must be `object`");
        } else if lists_arguments(schema) {
            let message = "JSON Schema ignores these keys; write `{type: object, properties: {NAME: {type: string}}}`";
            self.collector.refuse(key, message);
        }
    }

    /// Checks that what the tools and scorers name exists in one task.
    pub(super) fn task(
        &mut self,
        tools: &IndexMap<String, ToolEntry>,
        sandbox: &Part<'_, SandboxSpec>,
        scorers: &Part<'_, IndexMap<String, ScorerSpec>>,
    ) {
        for (name, scorer) in scorers.value {
            if let ScorerSpec::Command(command) = scorer {
                self.service_name(&scorers.key.join(name).join("in"), command.service.as_ref(), sandbox);
                self.scorer_user(&scorers.key.join(name), command, sandbox);
            }
        }
        for (name, tool) in tools.iter().take(MAX_TOOLS) {
            let key = Key::top("tools").join(name);
            self.service_name(&key.join("in"), tool.service.as_ref(), sandbox);
            self.user(&key, tool.user.as_ref(), sandbox);
            for (n, offered) in ScorerOffer::of(tool).iter().flat_map(|offer| offer.among(scorers.value)).enumerate() {
                let key = if tool.scorers.is_some() { key.join("scorers").join(n).join("name") } else { key.clone() };
                self.interim_scorer(&key, &offered.name, scorers);
            }
        }
    }

    fn interim_scorer(&mut self, key: &Key, name: &str, scorers: &Part<'_, IndexMap<String, ScorerSpec>>) {
        let shown = excerpt(name);
        match scorers.value.get(name) {
            None if self.collector.is_full() || self.collector.is_suppressed(&scorers.key.join(name).0) => {}
            None => {
                let (holder, known) = (scorers.key.0.join("."), scorers.value.keys().map(String::as_str));
                self.collector
                    .refuse(key, format!("`{shown}` is not in `{}`{}", excerpt(&holder), suggest(name, known)));
            }
            Some(ScorerSpec::Command(command)) => {
                let Some(exposed) = command.exposed_key() else { return };
                let message = format!(
                    "`{shown}` is `live` and has `{exposed}`, which the agent could read by calling it; \
                     make it `where: snapshot`, or list only other `scorers` here"
                );
                self.collector.refuse(key, message);
            }
            Some(_) => {}
        }
    }
}

/// As in `{city: string}` or `{city: {type: string}}`, which is a valid schema that names no argument.
fn lists_arguments(schema: &Value) -> bool {
    const TYPES: [&str; 6] = ["string", "integer", "number", "boolean", "array", "object"];
    let is_keyword = |key: &str| ["type", "properties", "not"].contains(&key) || key.ends_with("Properties");
    let is_type = |value: &Value| value.get("type").unwrap_or(value).as_str().is_some_and(|name| TYPES.contains(&name));
    let keys = schema.as_object().filter(|keys| !keys.is_empty());
    keys.is_some_and(|keys| keys.iter().all(|(key, value)| !is_keyword(key) && is_type(value)))
}

/// The schema less every keyword whose value is, or directly holds, a template.
fn without_templates(schema: &Value) -> Value {
    let is_pending = |value: &Value| value.as_str().is_some_and(is_template);
    match schema {
        Value::Array(items) => items.iter().map(without_templates).collect(),
        Value::Object(keywords) => (keywords.iter())
            .filter(|(keyword, value)| {
                let holds_one = value.as_array().is_some_and(|items| items.iter().any(is_pending));
                *keyword == "$ref" || !(is_template(keyword) || is_pending(value) || holds_one)
            })
            .map(|(keyword, value)| (keyword.clone(), without_templates(value)))
            .collect(),
        _ => schema.clone(),
    }
}
