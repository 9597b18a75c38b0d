//! The Jinja that templates are written in. It has no loader, so nothing can read a file.

use std::sync::LazyLock;

use evalq_core::diagnostics::excerpt;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, UndefinedBehavior, Value, filters, functions};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::cells;
use super::limits::{FUEL, MAX_INDENT, charge, charge_growth, charge_result, check_clock};

/// Enough for 20 loops or a few macros inside each other.
const MAX_RECURSION: usize = 24;
// The filters that evalq adds to a template's code.
/// Fails on a value with anything undefined in it.
pub(super) const DEFINED: &str = "_defined";
pub(super) const CHARGED: &str = "_charged";
pub(super) const PRINTED: &str = "_printed";
pub(super) const COMPARED: &str = "_compared";
pub(super) const TESTED: &str = "_tested";

/// The filters that, even in strict mode, accept an undefined value or refuse it without naming it.
const LENIENT_FILTERS: [&str; 19] = [
    "abs", "chain", "dictsort", "e", "escape", "format", "groupby", "indent", "items", "join", "lines", "list", "max",
    "min", "pprint", "round", "sort", "split", "zip",
];

pub(super) fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default()
}

/// With the engine's own filters.
static PLAIN_ENGINE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Strict);
    // Errors name what is undefined only in this mode.
    jinja.set_debug(true);
    jinja.set_fuel(Some(FUEL));
    jinja.set_recursion_limit(MAX_RECURSION);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_syntax(syntax());
    jinja.remove_global("debug");
    // With it a loop can nest a value so deep that dropping it overflows the stack.
    jinja.remove_global("namespace");
    jinja
});

pub(super) static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = PLAIN_ENGINE.clone();
    for name in LENIENT_FILTERS {
        jinja.add_filter(name, move |state: &State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            arguments.iter().try_for_each(|argument| require_defined(state, argument))?;
            if let [subject, others @ ..] = &arguments[..] {
                charge_growth(state, name, subject, others)?;
            }
            charge_result(state, PLAIN_ENGINE.empty_state().apply_filter(name, &arguments)?)
        });
    }
    jinja.add_filter("batch", charging(Value::from_function(filters::batch)));
    jinja.add_filter("map", charging(Value::from_function(filters::map)));
    jinja.add_filter("slice", charging(Value::from_function(filters::slice)));
    jinja.add_function("dict", charging(Value::from_function(functions::dict)));
    jinja.add_filter(CHARGED, charge_result);
    jinja.add_filter(COMPARED, cells::compared);
    jinja.add_filter(TESTED, cells::tested);
    jinja.add_filter("int", of_number(Value::from_function(filters::int)));
    jinja.add_filter("float", of_number(Value::from_function(filters::float)));
    jinja.set_unknown_method_callback(|state, subject, name, arguments| {
        charge_growth(state, name, subject, arguments)?;
        minijinja_contrib::pycompat::unknown_method_callback(state, subject, name, arguments)
    });
    // A null prints as nothing. As `None` it would pass for a target, and reach prompts.
    jinja.set_formatter(|out, state, value| {
        require_defined(state, value)?;
        if value.is_none() { Ok(()) } else { minijinja::escape_formatter(out, state, value) }
    });
    jinja.add_filter(PRINTED, printed);
    for (name, filter) in [
        ("capitalize", Value::from_function(filters::capitalize)),
        ("lower", Value::from_function(filters::lower)),
        ("replace", Value::from_function(filters::replace)),
        ("string", Value::from_function(filters::string)),
        ("title", Value::from_function(filters::title)),
        ("trim", Value::from_function(filters::trim)),
        ("upper", Value::from_function(filters::upper)),
    ] {
        jinja.add_filter(name, of_text(name, filter));
    }
    jinja.add_filter(DEFINED, |state: &State, value: Value| require_defined(state, &value).map(|()| value));
    jinja.add_filter("tojson", tojson);
    jinja.add_filter("fromjson", charging(Value::from_function(fromjson)));
    jinja.add_filter("fromlist", charging(Value::from_function(fromlist)));
    jinja.add_test("none", |state: &State, value: Value| require_defined(state, &value).map(|()| value.is_none()));
    jinja
});

/// For those that can put one value in many places.
fn charging(maker: Value) -> impl Fn(&mut State, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, arguments| {
        let made = maker.call(state, &arguments.into_values())?;
        charge_result(state, made)
    }
}

fn fromjson(text: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|error| Error::new(ErrorKind::InvalidOperation, format!("not JSON: {error}")))
}

fn fromlist(value: Value) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return Ok(value) };
    let list = crate::literal::list_in(text).map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause))?;
    Ok(minijinja::value::Serde(list).into())
}

fn printed(value: Value) -> Value {
    if value.is_none() { "".into() } else { value }
}

fn of_text(
    name: &'static str,
    filter: Value,
) -> impl Fn(&mut State, Value, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, text, arguments| {
        let arguments = [vec![printed(text)], arguments.into_values()].concat();
        check_clock().and_then(|()| charge_growth(state, name, &arguments[0], &arguments[1..]))?;
        filter.call(state, &arguments)
    }
}

/// Allows space around a number, as Jinja does, and says which text is none.
fn of_number(filter: Value) -> impl Fn(&mut State, Value, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, value, arguments| {
        let trimmed = value.as_str().map_or_else(|| value.clone(), |text| text.trim().into());
        filter.call(state, &[vec![trimmed], arguments.into_values()].concat()).map_err(|error| match value.as_str() {
            Some(text) if error.kind() == ErrorKind::InvalidOperation => {
                Error::new(error.kind(), format!("`{}` is not a number", excerpt(text)))
            }
            _ => error,
        })
    }
}

fn require_defined(state: &State, value: &Value) -> Result<(), Error> {
    // The engine has counted a text already.
    if value.as_object().is_some() || value.is_undefined() {
        charge(state, value, true).map(drop)
    } else {
        check_clock()
    }
}

/// Jinja's own writes `<` and `'` as `\u003c` and `\u0027`, which is right for a web page and wrong in a prompt.
fn tojson(state: &State, value: &Value, indent: Option<usize>, options: Kwargs) -> Result<String, Error> {
    require_defined(state, value)?;
    let indent = indent.or(options.get("indent")?);
    options.assert_all_used()?;
    let mut json = Vec::new();
    let written = match indent.map(|width| " ".repeat(width.min(MAX_INDENT))) {
        None => serde_json::to_writer(&mut json, value),
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(indent.as_bytes())))
        }
    };
    written.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}
