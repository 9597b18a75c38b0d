//! `init`: a small agent eval that runs as it is, with no key.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde_json::json;

use crate::display;
use crate::exit::{Failure, Outcome};

const FILES: [(&str, &str, u32); 3] = [
    ("eval.yaml", include_str!("starter/eval.yaml"), 0o666),
    ("tasks.jsonl", include_str!("starter/tasks.jsonl"), 0o666),
    ("tools/bash.sh", include_str!("starter/tools/bash.sh"), 0o777),
];

pub fn init(folder: &Path, json: bool) -> Outcome {
    let paths = FILES.map(|(name, ..)| folder.join(name));
    if let Some(taken) = paths.iter().find(|path| path.symlink_metadata().is_ok()) {
        return Err(Failure::bad_input(format!("{} is already there; choose another folder", taken.display())));
    }
    for (path, (_, content, mode)) in paths.iter().zip(FILES) {
        let write = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(content.as_bytes())
        };
        write().map_err(|error| Failure::bad_input(format!("cannot write {}: {error}", path.display())))?;
    }
    let written = paths.map(|path| path.display().to_string());
    display::print_as(json, &json!({"files": written}), |_| {
        format!("Wrote {}.\nRun it with: evalq run {}", written.join(", "), written[0])
    })
}
