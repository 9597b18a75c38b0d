//! `--sample` and `--skip`: choosing samples by their ids.

use evalq_core::diagnostics::excerpt;
use glob::Pattern;
use serde::Serialize;

const IDS_SHOWN: usize = 5;

#[derive(Clone, Debug, Default, Serialize)]
pub struct IdGlobs {
    /// If there are any, an id must match one.
    pub sample: Vec<String>,
    /// An id must match none.
    pub skip: Vec<String>,
}

/// Goes through one dataset's ids, and notes which globs have matched.
pub(crate) struct IdFilter<'a> {
    sample: Vec<Glob<'a>>,
    skip: Vec<Glob<'a>>,
    first_ids: Vec<String>,
    seen: u64,
    has_kept: bool,
}

struct Glob<'a> {
    text: &'a str,
    /// `None` if the text can only be an id, as one with an open bracket is.
    pattern: Option<Pattern>,
    has_matched: bool,
}

impl IdGlobs {
    pub fn is_empty(&self) -> bool {
        self.sample.is_empty() && self.skip.is_empty()
    }

    pub(crate) fn id_filter(&self) -> IdFilter<'_> {
        let [sample, skip] = [&self.sample, &self.skip].map(|texts| texts.iter().map(|text| Glob::new(text)).collect());
        IdFilter { sample, skip, first_ids: Vec::new(), seen: 0, has_kept: false }
    }
}

impl<'a> Glob<'a> {
    fn new(text: &'a str) -> Self {
        // An id is no path: one star crosses slashes, and more stars mean the same.
        let mut letters: Vec<_> = text.chars().collect();
        letters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
        Self { text, pattern: Pattern::new(&String::from_iter(letters)).ok(), has_matched: false }
    }

    fn matches(&mut self, id: &str) -> bool {
        let matches = self.text == id || self.pattern.as_ref().is_some_and(|pattern| pattern.matches(id));
        self.has_matched |= matches;
        matches
    }
}

impl IdFilter<'_> {
    pub fn keeps(&mut self, id: &str) -> bool {
        self.seen += 1;
        if self.first_ids.len() < IDS_SHOWN {
            self.first_ids.push(format!("`{}`", excerpt(id)));
        }
        let hits = |globs: &mut [Glob]| globs.iter_mut().map(|glob| usize::from(glob.matches(id))).sum::<usize>();
        let (wanted, skipped) = (hits(&mut self.sample), hits(&mut self.skip));
        let keeps = (wanted > 0 || self.sample.is_empty()) && skipped == 0;
        self.has_kept |= keeps;
        keeps
    }

    /// Until this is so, ids past `--limit` still have to be shown to [`IdFilter::keeps`].
    pub fn all_have_matched(&self) -> bool {
        self.sample.iter().chain(&self.skip).all(|glob| glob.has_matched)
    }

    /// Refuses a glob that matched no id, and a choice that leaves none.
    pub fn finish(&self) -> Result<(), String> {
        if self.seen == 0 {
            return Ok(());
        }
        for (flag, globs) in [("--sample", &self.sample), ("--skip", &self.skip)] {
            if let Some(glob) = globs.iter().find(|glob| !glob.has_matched) {
                let more = self.seen - self.first_ids.len() as u64;
                let more = if more > 0 { format!(" and {more} more") } else { String::new() };
                let (glob, ids) = (excerpt(glob.text), self.first_ids.join(", "));
                return Err(format!("{flag} `{glob}` matches no sample; the ids are {ids}{more}"));
            }
        }
        if self.has_kept { Ok(()) } else { Err("--skip leaves no sample".into()) }
    }
}
