//! Jinja templates and expressions. An undefined name is an error, and what a template gives is never expanded again.

mod cells;
mod dialect;
mod error;
mod guards;
mod limits;
mod tags;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use evalq_core::exact_json::json_size;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Expression};
use parking_lot::RwLock;
use serde::Serialize;
use serde_json::{Map, Value};

use self::dialect::JINJA;
pub use self::error::TemplateError;
pub(crate) use self::tags::mentions;

/// A worker renders the templates of many runs, so its cache is cleared at this size.
const MAX_CACHED_BYTES: usize = 64 << 20;
/// One template's output is bounded by its fuel, but an input, a schema or a sandbox may have any number of them.
const MAX_BYTES_PER_CONTEXT: usize = 256 << 20;
/// Where a JSON Schema wants a number, so that `maximum: "{{ row.n }}"` gives one.
const NUMBER_KEYWORDS: [&str; 9] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
];

/// The names that templates can read. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Context {
    names: minijinja::Value,
    /// The bytes that templates have given from it so far.
    given: Arc<AtomicUsize>,
}

impl Context {
    pub fn new(names: &impl Serialize) -> Self {
        Self { names: Serde(names).into(), given: Arc::default() }
    }

    fn run<T>(&self, work: impl FnOnce(minijinja::Value) -> Result<T, minijinja::Error>) -> Result<T, TemplateError> {
        limits::start_clock();
        work(self.names.clone()).map_err(|error| TemplateError::of_render(&error, self))
    }

    fn count(&self, bytes: usize) -> Result<(), TemplateError> {
        if self.given.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_BYTES_PER_CONTEXT {
            let most = MAX_BYTES_PER_CONTEXT >> 20;
            return Err(TemplateError::new(format!("the templates together give over {most} MiB for one sample")));
        }
        Ok(())
    }

    fn to_json(&self, value: &minijinja::Value) -> Result<Value, TemplateError> {
        let json = serde_json::to_value(value).map_err(TemplateError::new)?;
        self.count(json_size(&json)).map(|()| json)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Code {
    Template,
    Expression,
    /// An expression that is only tested for truth.
    Condition,
}

/// Renders templates, and keeps them compiled.
#[derive(Default)]
pub struct Templates {
    /// An environment is the only thing that can own a compiled template, so each has its own.
    templates: Cache<Environment<'static>>,
    expressions: Cache<Expression<'static, 'static>>,
    conditions: Cache<Expression<'static, 'static>>,
}

impl Templates {
    /// Checks the syntax alone.
    pub fn check(template: &str) -> Result<(), TemplateError> {
        if is_template(template) { compile(template).map(drop) } else { Ok(()) }
    }

    /// Checks the syntax alone.
    pub fn check_expression(expression: &str) -> Result<(), TemplateError> {
        compile_expression(expression, Code::Expression).map(drop)
    }

    pub fn render(&self, template: &str, context: &Context) -> Result<String, TemplateError> {
        if !is_template(template) {
            return Ok(template.to_owned());
        }
        let owner = cached(&self.templates, template, compile)?;
        let text = context.run(|names| owner.get_template("")?.render(names))?;
        context.count(text.len()).map(|()| text)
    }

    /// Renders every string inside, keys too. One that is a single `{{ … }}` and gives a list or map keeps that type.
    pub fn render_value(&self, value: &Value, context: &Context) -> Result<Value, TemplateError> {
        match value {
            Value::String(template) => self.render_string(template, context),
            Value::Array(items) => items.iter().map(|item| self.render_value(item, context)).collect(),
            Value::Object(entries) => self.render_map(entries, context).map(Value::Object),
            _ => Ok(value.clone()),
        }
    }

    pub fn evaluate(&self, expression: &str, context: &Context) -> Result<Value, TemplateError> {
        context.to_json(&self.value_of(expression, context)?)
    }

    pub fn holds(&self, condition: &str, context: &Context) -> Result<bool, TemplateError> {
        let compiled = cached(&self.conditions, condition, |condition| compile_expression(condition, Code::Condition))?;
        Ok(context.run(|names| compiled.eval(names))?.is_true())
    }

    fn render_string(&self, template: &str, context: &Context) -> Result<Value, TemplateError> {
        if let Some(expression) = sole_expression(template) {
            let value = self.value_of(expression, context)?;
            match (value.kind(), value.as_str()) {
                (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => return context.to_json(&value),
                (_, Some(_)) if template.trim() == template => return context.to_json(&value),
                _ => {}
            }
        }
        self.render(template, context).map(Value::String)
    }

    fn render_map(&self, entries: &Map<String, Value>, context: &Context) -> Result<Map<String, Value>, TemplateError> {
        let mut rendered = Map::new();
        for (key, value) in entries {
            let value = match value.as_str().and_then(sole_expression) {
                Some(expression) if NUMBER_KEYWORDS.contains(&key.as_str()) => self.evaluate(expression, context)?,
                _ => self.render_value(value, context)?,
            };
            if rendered.insert(self.render(key, context)?, value).is_some() {
                return Err(TemplateError::new(format!("`{key}` gives a key that is already there")));
            }
        }
        Ok(rendered)
    }

    fn value_of(&self, expression: &str, context: &Context) -> Result<minijinja::Value, TemplateError> {
        let compiled = cached(&self.expressions, expression, |code| compile_expression(code, Code::Expression))?;
        context.run(|names| compiled.eval(names))
    }
}

/// Whether rendering could change the text. `{#` alone does not count, since `${#list}` is everyday shell.
pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// The expression of a template that is one `{{ … }}` and nothing else.
pub fn sole_expression(template: &str) -> Option<&str> {
    let inside = template.trim().strip_prefix("{{")?.strip_suffix("}}")?;
    let is_balanced = inside.matches('{').count() == inside.matches('}').count();
    let is_sole = !is_template(inside) && (!inside.contains("}}") || is_balanced);
    is_sole.then(|| inside.strip_prefix(['-', '+']).unwrap_or(inside)).map(|inside| inside.trim_end_matches(['-', '+']))
}

/// Whether any text or key inside is a template.
pub fn has_templates(value: &Value) -> bool {
    match value {
        Value::String(text) => is_template(text),
        Value::Array(items) => items.iter().any(has_templates),
        Value::Object(entries) => entries.iter().any(|(key, value)| is_template(key) || has_templates(value)),
        _ => false,
    }
}

/// With its number of tokens.
type Compiled<T> = Result<(T, usize), TemplateError>;

fn compile(template: &str) -> Compiled<Environment<'static>> {
    let mut owner = JINJA.clone();
    guards::compile(template, Code::Template, |code| owner.add_template_owned("", code).map(|()| owner))
}

/// An expression may also be written in braces, as in a template.
fn compile_expression(expression: &str, kind: Code) -> Compiled<Expression<'static, 'static>> {
    guards::compile(sole_expression(expression).unwrap_or(expression), kind, |code| {
        // By itself first, since the brackets would make sense of `1) + (2`.
        JINJA.compile_expression_owned(code.clone())?;
        JINJA.compile_expression_owned(format!("({code}) | {}", dialect::DEFINED))
    })
}

/// By source, with the bytes that they take.
type Cache<T> = RwLock<(HashMap<String, Arc<T>>, usize)>;

fn cached<T>(cache: &Cache<T>, source: &str, compile: fn(&str) -> Compiled<T>) -> Result<Arc<T>, TemplateError> {
    const OVERHEAD_BYTES: usize = 2048;
    const BYTES_PER_TOKEN: usize = 128;
    if let Some(compiled) = cache.read().0.get(source) {
        return Ok(Arc::clone(compiled));
    }
    let (compiled, tokens) = compile(source).map(|(compiled, tokens)| (Arc::new(compiled), tokens))?;
    let (entries, bytes) = &mut *cache.write();
    if *bytes > MAX_CACHED_BYTES {
        (*entries, *bytes) = Default::default();
    }
    *bytes += 2 * source.len() + tokens * BYTES_PER_TOKEN + OVERHEAD_BYTES;
    entries.insert(source.to_owned(), Arc::clone(&compiled));
    Ok(compiled)
}
