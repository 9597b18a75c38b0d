//! The Jinja that templates are written in. It has no loader, so nothing can read a file.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, UndefinedBehavior, Value, filters};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

/// One unit pays for a step or for 64 bytes, so a render gives at most 128 MiB.
const FUEL: u64 = 2 << 20;
/// Enough for 20 loops or a few macros inside each other.
const MAX_RECURSION: usize = 24;
const MAX_INDENT: usize = 16;
/// The filter that fails on a value with anything undefined in it.
pub(super) const DEFINED: &str = "_defined";

/// The filters that, even in strict mode, accept an undefined value or refuse it without naming it.
const LENIENT_FILTERS: [&str; 19] = [
    "abs", "chain", "dictsort", "e", "escape", "format", "groupby", "indent", "items", "join", "lines", "list", "max",
    "min", "pprint", "round", "sort", "split", "zip",
];

/// With the engine's own filters.
static STOCK: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Strict);
    // Errors name what is undefined only in this mode.
    jinja.set_debug(true);
    jinja.set_fuel(Some(FUEL));
    jinja.set_recursion_limit(MAX_RECURSION);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default());
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.remove_global("debug");
    // With it a loop can nest a value so deep that dropping it overflows the stack.
    jinja.remove_global("namespace");
    jinja
});

pub(super) static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = STOCK.clone();
    for name in LENIENT_FILTERS {
        jinja.add_filter(name, move |state: &State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            arguments.iter().try_for_each(|argument| require_defined(state, argument))?;
            STOCK.empty_state().apply_filter(name, &arguments)
        });
    }
    // A null prints as nothing. As `None` it would pass for a target, and reach prompts.
    jinja.set_formatter(|out, state, value| {
        require_defined(state, value)?;
        if value.is_none() { Ok(()) } else { minijinja::escape_formatter(out, state, value) }
    });
    jinja.add_filter(DEFINED, |state: &State, value: Value| require_defined(state, &value).map(|()| value));
    jinja.add_filter("tojson", tojson);
    jinja.add_test("none", |state: &State, value: Value| require_defined(state, &value).map(|()| value.is_none()));
    jinja
});

/// Strict mode lets an undefined value through when it is inside a list or a map. The walk also pays for each text,
/// since a small list can hold one long text many times over, and `join` would build all of it first.
fn require_defined(state: &State, value: &Value) -> Result<(), Error> {
    let mut pending = vec![value.clone()];
    while let Some(value) = pending.pop() {
        let known = pending.len();
        match value.kind() {
            // The engine's own refusal is the one that knows the name.
            ValueKind::Undefined => drop(filters::bool(state, &value)?),
            ValueKind::Seq | ValueKind::Iterable => pending.extend(value.try_iter()?.take(FUEL as usize + 1)),
            ValueKind::Map => pending.extend(value.try_iter()?.filter_map(|key| value.get_item(&key).ok())),
            ValueKind::String => state.consume_fuel(value.as_str().map_or(0, str::len) as u64 / 64)?,
            _ => {}
        }
        state.consume_fuel((pending.len() - known) as u64)?;
    }
    Ok(())
}

/// Jinja's own writes `<` and `'` as `\u003c` and `\u0027`, which suits a web page and spoils a prompt.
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
