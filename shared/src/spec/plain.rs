//! Reads a YAML, JSON or TOML file that is not an eval, such as a Harbor task's, with the places of its keys.

use serde_json::Value;

use super::conform::Conformer;
use super::findings::Findings;
use super::places::Place;
use super::shape::Shape;
use super::source::Source;
use super::{Format, Places, document};
use crate::faults::Faults;

pub(crate) fn read_document(file: &str, bytes: &[u8], format: Format) -> Result<(Value, Places), Faults> {
    let source = Source::decode(file, bytes)?;
    let (mut findings, mut faults) = (Findings::default(), Vec::new());
    let root = document::read(&source, format, &mut faults)?;
    faults.into_iter().for_each(|fault| findings.add(|| fault));
    let (place, anything) = (Place::of(&root), Shape { anything: true, ..Shape::default() });
    let value = Conformer { source: &source, format, findings: &mut findings, path: Vec::new() }.value(root, &anything);
    value
        .filter(|_| findings.is_empty())
        .map(|value| (value, Places::new(source, place)))
        .ok_or_else(|| findings.into_faults())
}
