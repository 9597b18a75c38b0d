//! The reference page and the published schema keep up with the types.

use std::collections::BTreeSet;

use super::rules::{ACCEPTED, expand, lines};
use super::*;
use crate::json_schema::Schema;

fn collect_names<'a>(shape: &'a Shape, names: &mut BTreeSet<&'a str>) {
    names.extend(shape.words.iter().map(String::as_str));
    shape.list.iter().for_each(|list| collect_names(&list.item, names));
    for fields in &shape.maps {
        names.extend(fields.named.keys().map(String::as_str));
        fields.named.values().chain(fields.others.as_deref()).for_each(|shape| collect_names(shape, names));
    }
}

#[test]
fn the_reference_names_every_key_and_every_choice() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/eval-file.md")).unwrap();
    let (shape, mut names) = (Shape::of(&json_schema()), BTreeSet::new());
    collect_names(&shape, &mut names);
    assert!(names.contains("depends_on"), "the walk did not reach the nested keys");
    names.retain(|name| !page.contains(&format!("`{name}`")));
    assert!(names.is_empty(), "missing from docs/eval-file.md: {names:?}");
}

#[test]
fn the_published_schema_accepts_stored_evals_and_refuses_unknown_keys() {
    let schema = Schema::compile(&json_schema()).unwrap();
    for entries in lines(ACCEPTED) {
        assert_eq!(schema.check(&stored(Format::Json, expand(entries).to_string())), Ok(()), "{entries}");
    }
    assert!(schema.check(&eval_with("modle: a/b")).is_err());
}
