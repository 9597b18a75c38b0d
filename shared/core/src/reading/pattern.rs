//! A `regex` scorer's pattern, which typography does not keep from matching.

use std::borrow::Cow;

use regex::{Regex, RegexBuilder};

use super::typography::{composed, fold, plain};

pub struct Pattern {
    regex: Regex,
    ignore_case: bool,
    /// A pattern such as `^[^—]*$` is about typography, so it must see the output's own.
    names_typography: bool,
}

impl Pattern {
    pub fn new(pattern: &str, ignore_case: bool) -> Result<Self, String> {
        let pattern = composed(pattern);
        let regex =
            RegexBuilder::new(&pattern).case_insensitive(ignore_case).build().map_err(|error| error.to_string())?;
        let names_typography =
            plain(&pattern) != pattern || [r"\x", r"\u", r"\U"].iter().any(|code| pattern.contains(code));
        Ok(Self { regex, ignore_case, names_typography })
    }

    pub fn has_groups(&self) -> bool {
        self.regex.captures_len() > 1
    }

    /// The groups of the first match, or the match itself if the pattern has none.
    pub fn find(&self, text: &str) -> Option<Vec<String>> {
        let text = if self.names_typography { composed(text) } else { plain(text) };
        let found = self.regex.captures(&text)?;
        Some(
            found
                .iter()
                .skip(usize::from(self.has_groups()))
                .flatten()
                .map(|group| group.as_str().trim().into())
                .collect(),
        )
    }

    pub fn is_same(&self, found: &str, target: &str) -> bool {
        let form = |text| if self.ignore_case { Cow::from(fold(text)) } else { plain(text) };
        form(found) == form(target.trim())
    }

    /// Whether any output could give this target. With groups this cannot be known.
    pub fn can_give(&self, target: &str) -> bool {
        self.has_groups()
            || self.find(target.trim()).is_some_and(|found| found.iter().any(|found| self.is_same(found, target)))
    }
}
