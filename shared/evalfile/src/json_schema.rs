//! JSON Schemas that users write, for a tool's arguments or a model's answer.

use evalq_core::diagnostics::excerpt;
use jsonschema::error::ValidationErrorKind;
use jsonschema::{PatternOptions, ValidationError, Validator};
use serde_json::Value;

/// Compiling follows references by recursion, so their number is limited.
const MAX_REFERENCES: usize = 256;
const MAX_BACKTRACKING: usize = 100_000;
const REPORTED_ERRORS: usize = 5;
const REFERENCE_KEYWORDS: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

#[derive(Clone, Debug)]
pub struct Schema(Validator);

impl Schema {
    /// Reads no file and no URL: a schema may refer only to its own parts.
    pub fn compile(schema: &Value) -> Result<Self, String> {
        if !schema.is_object() {
            return Err("a schema must be a map, such as `{type: object}`".into());
        }
        let mut references = Vec::new();
        collect_references(schema, &mut references);
        references.sort_unstable();
        references.dedup();
        if let Some(outside) = references.iter().find(|target| !target.starts_with('#')) {
            let outside = excerpt(outside);
            return Err(format!(
                "`{outside}` is outside this schema; copy it into `$defs` and refer to `#/$defs/NAME`"
            ));
        }
        if references.len() > MAX_REFERENCES {
            return Err(format!("a schema may refer to at most {MAX_REFERENCES} definitions"));
        }
        jsonschema::options()
            .offline()
            .should_validate_formats(false)
            .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKING))
            .build(schema)
            .map(Self)
            .map_err(|error| format!("not valid JSON Schema: {}", describe(first_cause(&error))))
    }

    /// The error is short enough to show to a model.
    pub fn check(&self, value: &Value) -> Result<(), String> {
        if self.0.is_valid(value) {
            return Ok(());
        }
        let errors: Vec<_> = self.0.iter_errors(value).take(REPORTED_ERRORS).map(|error| describe(&error)).collect();
        Err(errors.join("; "))
    }
}

/// "Fits none of the alternatives" tells an author less than why it does not fit the usual one.
fn first_cause<'a>(error: &'a ValidationError<'static>) -> &'a ValidationError<'static> {
    match error.kind() {
        ValidationErrorKind::AnyOf { context } => context.iter().flatten().next().map_or(error, first_cause),
        _ => error,
    }
}

fn describe(error: &ValidationError<'_>) -> String {
    const MAX_CHARS: usize = 400;
    let problem = error.masked_with(excerpt(&error.instance().to_string())).to_string();
    let problem: String = problem.chars().take(MAX_CHARS).collect();
    match error.instance_path().as_str() {
        "" => problem,
        path => format!("at {}: {problem}", excerpt(path)),
    }
}

fn collect_references<'a>(schema: &'a Value, found: &mut Vec<&'a str>) {
    match schema {
        Value::Array(items) => items.iter().for_each(|item| collect_references(item, found)),
        Value::Object(keywords) => {
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    (keyword, Value::String(target)) if REFERENCE_KEYWORDS.contains(&keyword) => found.push(target),
                    // These hold data, in which `$ref` means nothing.
                    ("const" | "default" | "enum" | "examples", _) => {}
                    // Here the keys are names, and a property may well be called `default`.
                    ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values().for_each(|schema| collect_references(schema, found));
                    }
                    _ => collect_references(value, found),
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    #[test]
    fn a_mismatch_is_named_briefly() {
        let schema = json!({"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}});
        let schema = Schema::compile(&schema).unwrap();
        assert_eq!(schema.check(&json!({"n": 1})), Ok(()));
        let error = schema.check(&json!({"n": "x".repeat(10_000)})).unwrap_err();
        assert!(error.starts_with("at /n: ") && error.contains("integer") && error.len() < 200, "{error}");
    }

    #[test]
    fn a_schema_stands_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}").unwrap();
        for target in ["other.json".to_owned(), format!("file://{}", file.path().display())] {
            let error = Schema::compile(&json!({"properties": {"default": {"$ref": target}}})).unwrap_err();
            assert!(error.contains("outside this schema"), "{error}");
        }
        assert!(Schema::compile(&json!({"default": {"$ref": "data"}, "properties": {"$ref": {}}})).is_ok());
    }

    #[test]
    fn invalid_schemas_are_refused() {
        for schema in [json!(true), json!({"type": "objekt"}), json!({"$ref": "#/nowhere"}), json!({"pattern": "("})] {
            assert!(Schema::compile(&schema).is_err(), "{schema}");
        }
    }

    #[test]
    fn references_cannot_overflow_the_stack() {
        let chain = |length: usize| {
            let link = |n| (format!("d{n}"), json!({"properties": {"a": {"$ref": format!("#/$defs/d{}", n + 1)}}}));
            let links: Map<_, _> = (1..length).map(link).chain([(format!("d{length}"), json!({}))]).collect();
            Schema::compile(&json!({"$ref": "#/$defs/d1", "$defs": links}))
        };
        assert_eq!(chain(MAX_REFERENCES).unwrap().check(&json!({})), Ok(()));
        assert!(chain(MAX_REFERENCES + 1).unwrap_err().contains("at most"));
        let circle = Schema::compile(&json!({"type": "object", "allOf": [{"$ref": "#"}]}));
        assert!(circle.and_then(|schema| schema.check(&json!(1))).is_err());
    }

    #[test]
    fn a_backtracking_pattern_gives_up() {
        let schema = Schema::compile(&json!({"pattern": "^(?=a)(a+)+\\1b$"})).unwrap();
        assert!(schema.check(&json!("a".repeat(100))).is_err());
    }
}
