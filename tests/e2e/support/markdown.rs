//! Reads the manual's pages and their fenced blocks.

use std::fs;
use std::path::{Path, PathBuf};

/// The repository.
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Block<'a> {
    /// That of the section which the block is in.
    pub heading: &'a str,
    /// A block after a line that is only "`PATH`:" is the content of that file.
    pub file: Option<&'a str>,
    pub language: &'a str,
    pub body: &'a str,
}

/// The Markdown files in a folder of the repository.
pub fn pages(folder: &str) -> impl Iterator<Item = PathBuf> {
    let paths = fs::read_dir(Path::new(ROOT).join(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

pub fn blocks(page: &str) -> impl Iterator<Item = Block<'_>> {
    let (parts, mut heading) = (Vec::from_iter(page.split("\n```")), "");
    (1..parts.len()).step_by(2).map(move |n| {
        let mut lines_before = parts[n - 1].trim_end().lines().rev();
        let new_heading = lines_before.clone().find(|line| line.starts_with('#'));
        heading = new_heading.map_or(heading, |line| line.trim_start_matches(['#', ' ']));
        let quoted = lines_before.next().and_then(|line| line.strip_prefix('`')?.strip_suffix("`:"));
        let (language, body) = parts[n].split_once('\n').unwrap();
        Block { heading, file: quoted.filter(|name| !name.contains(' ')), language, body }
    })
}
