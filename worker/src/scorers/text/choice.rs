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

pub fn score(output: &str, targets: &[&str], options: &[String]) -> Score {
    let expected: Option<Vec<Letters>> = targets.iter().map(|target| only_letters(target)).collect();
    let Some(expected) = expected else {
        return Score::unscored("the target is not the letters of options");
    };
    let line = MARKER.find_iter(output).last().and_then(|marker| output[marker.end()..].lines().next());
    let chosen = match line {
        Some(line) => quoted_option(line, options).or_else(|| labels(line)).or_else(|| only_letters(line)),
        None => quoted_option(output, options).or_else(|| only_letters(output)),
    };
    match chosen {
        Some(chosen) => Score::passed(chosen == expected.into_iter().flatten().collect()),
        None => wrong("the output has no `ANSWER:` line with the letters of options"),
    }
}

/// A letter and its own option, which may well name other letters: `D) Both (A) and (B)`.
fn quoted_option(text: &str, options: &[String]) -> Option<Letters> {
    let is_noise = |character: char| !character.is_alphanumeric();
    let (letter, rest) = text.trim_start_matches(is_noise).split_once(is_noise)?;
    let letter = letter.parse::<char>().ok()?.to_ascii_uppercase();
    let (_, option) = ('A'..='Z').zip(options).find(|(own, _)| *own == letter)?;
    // `A, B` lists two, even where the first option is the text `B`.
    let is_listed = text.contains(',') && !option.contains(',');
    (!is_listed && rest.trim_matches(is_noise) == option.trim_matches(is_noise)).then(|| [letter].into())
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
    let is_letter = |word: &str| word.trim_matches(['.', ')']).len() == 1 && word.starts_with(char::is_uppercase);
    // `A-C` and `A. C.` are lists.
    let is_list = words().any(is_letter) && words().all(|word| is_letter(word) || ["", "and"].contains(&word));
    if is_list || words().next() == Some("or") {
        return None;
    }
    let more = words().filter_map(|word| word.strip_suffix(')')?.parse::<char>().ok());
    letters.extend(more.filter(char::is_ascii_uppercase));
    Some(letters)
}
