//! Multiple choice: the letters on the last `ANSWER:` line against the target's.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use evalq_shared::trial::Score;
use regex::Regex;

use super::wrong;

type Letters = BTreeSet<char>;

#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static MARKER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)answer[ *_]*[:：][\s*_]*").expect("a valid pattern"));

pub fn score(output: &str, targets: &[&str]) -> Score {
    let expected: Option<Vec<Letters>> = targets.iter().map(|target| only_letters(target)).collect();
    let Some(expected) = expected else {
        return Score::unscored("the target is not the letters of options");
    };
    let line = MARKER.find_iter(output).last().and_then(|marker| output[marker.end()..].lines().next());
    match line.and_then(|line| only_letters(line).or_else(|| labels(line))) {
        Some(chosen) => Score::passed(chosen == expected.into_iter().flatten().collect()),
        None => wrong("the output has no `ANSWER:` line with the letters of options"),
    }
}

/// `B`, `(b).`, `$\boxed{B}$`, `A, C`, `A and C` or `AC`, and no other word.
fn only_letters(text: &str) -> Option<Letters> {
    let mut letters = Letters::new();
    for word in text.split(|character: char| !character.is_alphanumeric()) {
        match word {
            "" | "and" | "AND" | "boxed" | "text" => {}
            word if word.bytes().all(|byte| byte.is_ascii_uppercase()) => letters.extend(word.chars()),
            word if word.len() == 1 => letters.extend(word.to_ascii_uppercase().chars()),
            _ => return None,
        }
    }
    (!letters.is_empty() && letters.iter().all(char::is_ascii_uppercase)).then_some(letters)
}

/// Options given with their text: `B. Paris`, `B (Paris)` or `A) red, C) blue`.
fn labels(line: &str) -> Option<Letters> {
    let line = line.replace(['*', '_'], "");
    let (head, rest) = line.trim_start_matches('(').split_once(['.', ')', ':', '(', '-', '–', '—'])?;
    let mut letters = only_letters(head)?;
    let words = || rest.split_whitespace().map(|word| word.trim_matches(['(', ',']));
    if words().next() == Some("or") {
        return None;
    }
    let more = words().filter_map(|word| word.strip_suffix(')')?.parse::<char>().ok());
    letters.extend(more.filter(char::is_ascii_uppercase));
    Some(letters)
}
