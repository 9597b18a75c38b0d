//! The folders `tests/` and `solution/`, less what a `.harborignore` in them leaves out.

use std::path::Path;
use std::sync::LazyLock;

use evalq_core::diagnostics::excerpt;
use evalq_core::plan::{FileSource, Files};
use glob::{MatchOptions, Pattern};
use regex::{Regex, regex};

use super::names_in;
use super::task::TaskFolder;

const IGNORE_FILE: &str = ".harborignore";
const MAX_DEPTH: usize = 100;
/// A larger file is no script.
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Scripts {
    pub files: Files,
    /// Each file, as a path in the task.
    pub sources: Vec<String>,
}

/// A line of a `.harborignore`, which is written as a `.gitignore` is.
#[derive(Clone)]
struct Rule {
    /// Of the path in the task.
    pattern: Pattern,
    keeps: bool,
    only_folders: bool,
}

impl Rule {
    fn read(folder: &str, line: &str) -> Result<Self, String> {
        let (keeps, text) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest));
        let (only_folders, text) = text.strip_suffix('/').map_or((false, text), |rest| (true, rest));
        let mut glob = Pattern::escape(folder) + if text.contains('/') { "/" } else { "/**/" };
        let mut letters = text.trim_start_matches('/').chars();
        while let Some(letter) = letters.next() {
            match letter {
                '\\' => glob.extend(letters.next().map(|next| Pattern::escape(&next.to_string()))),
                '^' if glob.ends_with('[') => glob.push('!'),
                _ => glob.push(letter),
            }
        }
        // For git, `a/**` is what is inside `a`.
        let glob = if glob.ends_with("/**") { glob + "/*" } else { glob };
        let pattern =
            Pattern::new(&glob).map_err(|_| format!("evalq does not support the pattern `{}`", excerpt(line)))?;
        Ok(Self { pattern, keeps, only_folders })
    }

    fn matches(&self, path: &str, is_folder: bool) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        (is_folder || !self.only_folders) && self.pattern.matches_with(path, options)
    }
}

impl TaskFolder<'_> {
    /// Lays `folders` over each other at `destination`, which is emptied first unless it ends in a slash.
    pub fn scripts(&self, folders: &[String], destination: &str, entry: &str) -> Scripts {
        let (mut scripts, mut place) = (Scripts::default(), destination.to_owned());
        for folder in folders.iter().filter(|folder| self.path(folder).is_dir()) {
            let mut kept = Vec::new();
            if self.list(folder, Vec::new(), &mut kept) {
                scripts.files.insert(place.clone(), FileSource::Path { path: self.asset(folder) });
                // The next folder needs another key for the same place.
                place.push_str(if place.ends_with('/') { "./" } else { "/" });
            } else {
                for source in &kept {
                    let place = format!("{}{}", destination.trim_end_matches('/'), &source[folder.len()..]);
                    scripts.files.shift_remove(&place);
                    scripts.files.insert(place, FileSource::Path { path: self.asset(source) });
                }
                place = format!("{}/", destination.trim_end_matches('/'));
            }
            scripts.sources.append(&mut kept);
        }
        let entries = Vec::from_iter(folders.iter().map(|folder| format!("{folder}/{entry}")));
        if let Some(last) = entries.last().filter(|_| !entries.iter().any(|entry| scripts.sources.contains(entry))) {
            self.diagnostic(last, "the task needs this file");
        }
        scripts
    }

    /// Adds the files that are kept, and says whether the folder can be sent whole.
    fn list(&self, folder: &str, mut rules: Vec<Rule>, kept: &mut Vec<String>) -> bool {
        let names = names_in(&self.path(folder)).map_err(|error| self.diagnostic(folder, error)).unwrap_or_default();
        let ignore = format!("{folder}/{IGNORE_FILE}");
        let mut is_whole = !names.iter().any(|name| name == IGNORE_FILE);
        let text = if is_whole { None } else { self.text(&ignore) }.unwrap_or_default();
        for line in text.lines().map(str::trim_end).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            rules.extend(Rule::read(folder, line).map_err(|why| self.diagnostic(&ignore, why)).ok());
        }
        for path in names.iter().filter(|name| *name != IGNORE_FILE).map(|name| format!("{folder}/{name}")) {
            let is_folder = self.path(&path).symlink_metadata().is_ok_and(|about| about.is_dir());
            if rules.iter().rfind(|rule| rule.matches(&path, is_folder)).is_some_and(|rule| !rule.keeps) {
                continue;
            } else if !is_folder {
                kept.push(path);
            } else if path.split('/').count() > MAX_DEPTH {
                self.diagnostic(folder, format!("folders are nested over {MAX_DEPTH} deep"));
            } else {
                is_whole &= self.list(&path, rules.clone(), kept);
            }
        }
        is_whole
    }

    /// Whether these tests look as if they start a program as another user, which may then write the reward.
    pub fn changes_user(&self, sources: &[String]) -> bool {
        #[expect(clippy::unwrap_used, reason = "the pattern is fixed")]
        static CHANGE: LazyLock<Regex> = LazyLock::new(|| {
            let start = r#"(?m)^[ \t]*([^#\s][^\n]*[ \t;&|(`"'/])?"#;
            let programs = r#"(su|runuser|setpriv|gosu|su-exec|chpst|setuidgid)[ \t"']"#;
            let sudo = r#"sudo[ \t"'][^\n]*(\B-[a-zA-Z]*u\b|--user|reward|/logs/verifier|/tests/)"#;
            let sudo_runner = r#"sudo([ \t]+(-\S+|\w+=\S*))*[ \t]+(\S*/)?(pytest|python3?|uvx?|bash|sh)\b"#;
            let python = r"\bset(e|re|res)?uid\(|\bsubprocess\.\w+\([^)]*\buser=";
            Regex::new(&format!("{start}({programs}|{sudo}|{sudo_runner})|{python}")).unwrap()
        });
        let may_be_script = |path: &&String| {
            Path::new(path).extension().is_none_or(|end| ["sh", "bash", "py"].iter().any(|known| end == *known))
        };
        sources.iter().filter(may_be_script).any(|path| {
            let bytes = (self.read_file)(&format!("{}{path}", self.inner), MAX_SCRIPT_BYTES).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let is_shell = path.ends_with(".sh") || regex!(r"\A#!.*\b(ba|da|k|z)?sh\b").is_match(&text);
            // Test cases often act as a user only to check what that user may do.
            let may_write = is_shell || text.contains("/logs/verifier");
            may_write && CHANGE.is_match(&text)
        })
    }
}
