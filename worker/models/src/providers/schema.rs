//! A tool's schema in the form that servers accept. Calls are still checked against the schema as it was written.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::json::{Object, items, paragraphs, text};

const COMBINATORS: [&str; 3] = ["anyOf", "oneOf", "allOf"];

/// With the `type` and `properties` that many servers require.
pub fn as_object(schema: &Value) -> Cow<'_, Value> {
    if schema["type"] == "object" && schema["properties"].is_object() {
        return Cow::Borrowed(schema);
    }
    let mut fields = schema.as_object().cloned().unwrap_or_default();
    fields.insert("type".into(), "object".into());
    fields.entry("properties").or_insert(json!({}));
    Cow::Owned(fields.into())
}

/// [`as_object`], for APIs that reject a combinator at the top. The properties of its branches are merged, and the
/// combinator itself moves to the description, where the model still reads it.
pub fn flattened(schema: &Value) -> Cow<'_, Value> {
    let Some(fields) = schema.as_object().filter(|fields| COMBINATORS.iter().any(|name| fields.contains_key(*name)))
    else {
        return as_object(schema);
    };
    let (rules, mut fields): (Object, Object) =
        fields.clone().into_iter().partition(|(name, _)| COMBINATORS.contains(&name.as_str()));
    let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
    for branch in rules.values().flat_map(items) {
        let target = text(&branch["$ref"]).strip_prefix('#').and_then(|pointer| schema.pointer(pointer));
        for (name, property) in target.unwrap_or(branch)["properties"].as_object().into_iter().flatten() {
            let merged = properties.entry(name).or_insert_with(|| property.clone());
            if merged != property && schema["properties"].get(name).is_none() {
                *merged = json!({"anyOf": [merged, property]});
            }
        }
    }
    let rules = format!("The arguments must also fit this schema: {}", Value::from(rules));
    fields.insert("description".into(), paragraphs([text(&schema["description"]), &rules].into_iter()).into());
    fields.insert("type".into(), "object".into());
    fields.insert("properties".into(), properties.into());
    Cow::Owned(fields.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_without_arguments_gets_its_type_and_properties() {
        for schema in [json!({}), json!({"type": "object"}), json!(true)] {
            assert_eq!(*flattened(&schema), json!({"type": "object", "properties": {}}));
        }
    }

    #[test]
    fn the_branches_of_a_union_are_merged() {
        let by_id = json!({"properties": {"by": {"const": "id"}, "id": {"type": "integer"}}});
        let by_name = json!({"properties": {"by": {"const": "name"}}});
        let schema = json!({"anyOf": [{"$ref": "#/$defs/id"}, by_name], "$defs": {"id": by_id}});
        let flat = flattened(&schema);
        let by = json!({"anyOf": [{"const": "id"}, {"const": "name"}]});
        assert_eq!(flat["properties"], json!({"by": by, "id": {"type": "integer"}}));
        assert!(
            flat.get("anyOf").is_none() && flat["type"] == "object" && text(&flat["description"]).contains("anyOf")
        );
    }
}
