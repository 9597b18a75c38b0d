//! Jinja templates and expressions. An undefined name is an error, and what a template gives is never expanded again.

mod dialect;
mod error;
mod size;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Expression};
use parking_lot::RwLock;
use serde::Serialize;
use serde_json::{Map, Value};

use self::dialect::JINJA;
pub use self::error::TemplateError;

/// A worker meets the templates of many runs, so its cache starts afresh at this size.
const MAX_CACHED_BYTES: usize = 16 << 20;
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

/// The names that a template can read. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Context(minijinja::Value);

impl Context {
    pub fn new(names: &impl Serialize) -> Self {
        Self(Serde(names).into())
    }
}

/// Renders templates, and keeps them compiled.
#[derive(Default)]
pub struct Templates {
    /// An environment is the only thing that can own a compiled template, so each has its own.
    templates: Cache<Environment<'static>>,
    expressions: Cache<Expression<'static, 'static>>,
}

impl Templates {
    /// Checks the syntax alone.
    pub fn check(template: &str) -> Result<(), TemplateError> {
        if is_template(template) { compile(template).map(drop) } else { Ok(()) }
    }

    /// Checks the syntax alone.
    pub fn check_expression(expression: &str) -> Result<(), TemplateError> {
        compile_expression(expression).map(drop)
    }

    pub fn render(&self, template: &str, context: &Context) -> Result<String, TemplateError> {
        if !is_template(template) {
            return Ok(template.to_owned());
        }
        let owner = self.templates.get(template, compile)?;
        let rendered = owner.get_template("").and_then(|compiled| compiled.render(context.0.clone()));
        rendered.map_err(|error| TemplateError::of_render(&error, context))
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
        to_json(&self.value_of(expression, context)?)
    }

    pub fn holds(&self, expression: &str, context: &Context) -> Result<bool, TemplateError> {
        Ok(self.value_of(expression, context)?.is_true())
    }

    fn render_string(&self, template: &str, context: &Context) -> Result<Value, TemplateError> {
        if let Some(expression) = sole_expression(template) {
            let value = self.value_of(expression, context)?;
            match (value.kind(), value.as_str()) {
                (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => return to_json(&value),
                (_, Some(text)) if template.trim() == template => return Ok(text.into()),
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
        let compiled = self.expressions.get(expression, compile_expression)?;
        compiled.eval(context.0.clone()).map_err(|error| TemplateError::of_render(&error, context))
    }
}

impl fmt::Debug for Templates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Templates").finish_non_exhaustive()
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

fn compile(template: &str) -> Result<Environment<'static>, TemplateError> {
    size::check(template)?;
    let mut owner = JINJA.clone();
    owner.add_template_owned("", template.to_owned()).map_err(|error| TemplateError::of_syntax(&error, template))?;
    Ok(owner)
}

/// An expression may also be written in braces, as in a template.
fn compile_expression(expression: &str) -> Result<Expression<'static, 'static>, TemplateError> {
    let expression = sole_expression(expression).unwrap_or(expression);
    size::check(&format!("{{{{ {expression} }}}}"))?;
    let refuse = |error| TemplateError::of_syntax(&error, expression);
    // Alone first, so that the brackets below cannot complete a broken one.
    JINJA.compile_expression_owned(expression.to_owned()).map_err(refuse)?;
    JINJA.compile_expression_owned(format!("({expression}) | {}", dialect::DEFINED)).map_err(refuse)
}

fn to_json(value: &minijinja::Value) -> Result<Value, TemplateError> {
    serde_json::to_value(value).map_err(TemplateError::new)
}

struct Cache<T>(RwLock<(HashMap<String, Arc<T>>, usize)>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T> Cache<T> {
    fn get(&self, source: &str, compile: fn(&str) -> Result<T, TemplateError>) -> Result<Arc<T>, TemplateError> {
        const OVERHEAD_BYTES: usize = 2048;
        if let Some(compiled) = self.0.read().0.get(source) {
            return Ok(Arc::clone(compiled));
        }
        let compiled = Arc::new(compile(source)?);
        let (entries, bytes) = &mut *self.0.write();
        if *bytes > MAX_CACHED_BYTES {
            (*entries, *bytes) = Default::default();
        }
        *bytes += source.len() + OVERHEAD_BYTES;
        entries.insert(source.to_owned(), Arc::clone(&compiled));
        Ok(compiled)
    }
}
