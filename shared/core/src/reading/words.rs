//! Splits a folded text into words, in scripts with and without spaces.

use icu_properties::CodePointMapData;
use icu_properties::props::{GeneralCategoryGroup, LineBreak};
use unicode_segmentation::UnicodeSegmentation;

use super::numeral::{is_unit, sign_start};
use super::typography::category;
use super::{re, tail};

/// The words and punctuation, each between single spaces, so that one such text holds another only as whole words.
pub fn spaced(text: &str) -> String {
    let mut spaced = String::from(" ");
    for (at, word) in text.split_word_bound_indices() {
        let mut before = &text[..at];
        if continues(before, &text[at..]) {
            spaced.pop();
            spaced.extend([word, " "]);
            continue;
        }
        let mut push = |word: &str| {
            if !word.trim().is_empty() {
                spaced.extend([word, " "]);
            }
        };
        if !word.starts_with(|first: char| first.is_ascii_digit()) {
            split_further(word, &mut push);
            continue;
        }
        let (number, unit) = word.split_at(word.trim_end_matches(char::is_alphabetic).len());
        // `1990s` is a decade.
        let has_unit = is_unit(unit) && !(unit == "S" && number.ends_with('0'));
        let (number, unit) = if has_unit { (number, unit) } else { (word, "") };
        let whole = number.split_once('.').filter(|(_, decimals)| decimals.bytes().all(|digit| digit == b'0'));
        let number = whole.map_or(number, |(whole, _)| whole);
        // Unicode leaves the point of `.5` and the sign of `-5` outside the word.
        let point = before.strip_suffix('.').filter(|rest| !rest.ends_with(|c: char| c.is_alphanumeric() || c == '.'));
        before = point.unwrap_or(before);
        let sign = if sign_start(before).is_some() { "-" } else { "" };
        if point.is_some() || !sign.is_empty() {
            push(&format!("{sign}{}{number}", &text[before.len()..at]));
        } else {
            split_further(number, &mut push);
        }
        push(unit);
    }
    spaced
}

/// Whether one word goes on here although Unicode ends it, as in `1/5`, `2^5`, `10:30` and `NON-TOXIC`.
fn continues(before: &str, after: &str) -> bool {
    let (before, mark, after) = match (before.as_bytes().last(), after.as_bytes().first()) {
        (Some(mark @ (b'/' | b'^' | b':' | b'-')), _) => (&before[..before.len() - 1], mark, after),
        (_, Some(mark @ (b'/' | b'^' | b':' | b'-'))) => (before, mark, &after[1..]),
        _ => return false,
    };
    let is_digit = |character: char| character.is_ascii_digit();
    if *mark == b'-' {
        return after.starts_with(char::is_alphabetic) && re!(r"(?-u:\b)(?:NON|ANTI)$").is_match(tail(before));
    }
    // The year of a date or a season is a word of its own.
    let is_year = re!(r"(?-u:\b)(?:1[1-9]|20)[0-9]{2}$").is_match(tail(before))
        || re!(r"^(?:1[1-9]|20)[0-9]{2}(?-u:\b)").is_match(after);
    before.ends_with(is_digit) && after.starts_with(is_digit) && !is_year
}

/// Unicode also keeps `_PARIS_`, `CITY:PARIS`, `1,2,3`, `L'ITALIE`, `PARIS'S` and Korean with its particles whole.
fn split_further(word: &str, push: &mut impl FnMut(&str)) {
    let bare = word.trim_matches('_');
    let is_list = bare.split(',').skip(1).last().is_some_and(|group| group.len() < 3);
    let word = if bare.is_empty() { word } else { bare };
    for part in word.split_inclusive(|character| character == ':' || (is_list && character == ',')) {
        let (part, mark) = part.split_at(part.trim_end_matches([':', ',']).len());
        let (part, possessive) = part.split_at(part.strip_suffix("'S").unwrap_or(part).len());
        let is_elided = part.len() > 4 && ["L'", "D'"].iter().any(|article| part.starts_with(article));
        let (article, part) = part.split_at(if is_elided { 2 } else { 0 });
        push(article);
        split_around(part, is_hangul).for_each(&mut *push);
        push(possessive);
        push(mark);
    }
}

/// Each character of a script that does not set its words apart, and the runs of other text between them.
pub fn characters_and_runs(text: &str) -> impl Iterator<Item = &str> {
    split_around(text, |character| {
        let unspaced = [LineBreak::Ideographic, LineBreak::ConditionalJapaneseStarter, LineBreak::ComplexContext];
        is_hangul(character) || unspaced.contains(&line_break(character)) || ['、', '。'].contains(&character)
    })
}

/// Letters, digits and their accents.
pub fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || GeneralCategoryGroup::Mark.contains(category(character))
}

fn split_around(mut text: &str, stands_alone: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = match text.find(|character: char| !character.is_ascii() && stands_alone(character)) {
            Some(0) => text.graphemes(true).next()?.len(),
            found => found.unwrap_or(text.len()),
        };
        let piece;
        (piece, text) = text.split_at(end);
        (!piece.is_empty()).then_some(piece)
    })
}

fn is_hangul(character: char) -> bool {
    [LineBreak::H2, LineBreak::H3].contains(&line_break(character))
}

fn line_break(character: char) -> LineBreak {
    CodePointMapData::<LineBreak>::new().get(character)
}
