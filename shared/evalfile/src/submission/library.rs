//! Reads a file of tools for `tools push`.

use std::path::Path;

use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use evalq_core::plan::LibraryTool;
use indexmap::IndexMap;

use super::assets::{Assets, check_first_line};
use super::{folder_of, read_file};
use crate::spec;

const MAX_SCRIPT_BYTES: u64 = 16 << 20;

/// Each tool comes with the text of its `script`.
pub fn library_from_path(path: &Path) -> Result<IndexMap<String, LibraryTool>, Diagnostics> {
    let (name, bytes, format) = read_file(path)?;
    let entries = spec::parse_library(&name, &bytes, format)?;
    let files = Assets::in_folder(folder_of(path)).map_err(|error| Diagnostic::in_file(&name, error))?;
    let text = |script: &String| {
        let bytes = files.read(script, MAX_SCRIPT_BYTES)?;
        check_first_line(&bytes).map_err(|cause| format!("`{script}` would not start: {cause}"))?;
        String::from_utf8(bytes).map_err(|_| format!("`{script}` is not text"))
    };
    let (mut tools, mut diagnostics) = (IndexMap::new(), Vec::new());
    for (key, entry) in entries {
        match entry.script.as_ref().map(text).transpose() {
            Ok(script) => drop(tools.insert(key, LibraryTool { entry, script })),
            Err(cause) => {
                diagnostics.push(Diagnostic { key: Some(format!("{key}.script")), ..Diagnostic::in_file(&name, cause) })
            }
        }
    }
    if diagnostics.is_empty() { Ok(tools) } else { Err(Diagnostics(diagnostics)) }
}
