//! Reads a row's options, in whichever shape it has them, and separates them from their own labels.

use std::sync::LazyLock;

use evalq_core::diagnostics::excerpt;
use evalq_core::reading::letters::without_marks;
use regex::Regex;
use serde_json::{Map, Value};

use super::text_of;
use crate::literal;

const SEPARATORS: [char; 5] = ['\n', '\t', '|', ';', ','];
const SPLIT_HINT: &str = "write a JSON list, or split the cell yourself, as in `choices: row.choices.split('|')`";
/// What stands between positions in an option such as `Both A and C` or `1 and 2 only`.
const JOINING_WORDS: [&str; 16] = [
    "and", "or", "both", "only", "alone", "either", "neither", "nor", "but", "not", "are", "is", "correct", "true",
    "same", "as",
];

/// `A) `, `(a)`, `[A]`, `A.`, `a ) `, `A: ` or `1. `.
const LABEL: &str = r"[(\[]?([A-Za-z]) ?[)\]] *|([A-Z])[.．、：] *|([A-Za-z])[.:] +|\(?([0-9]{1,2})[.)] +";
#[expect(clippy::unwrap_used, reason = "the pattern is fixed")]
static LABEL_FIRST: LazyLock<Regex> = LazyLock::new(|| Regex::new(&format!("^(?:{LABEL})")).unwrap());
#[expect(clippy::unwrap_used, reason = "the pattern is fixed")]
static LABEL_WITHIN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("(?:^|[ \t\r\n,;|]+)(?:{LABEL})")).unwrap());

/// Words, in lower case, by which an option points at others.
#[expect(clippy::unwrap_used, reason = "the pattern is fixed")]
static REFERS_TO_OTHERS: LazyLock<Regex> = LazyLock::new(|| {
    let english = [
        "(all|none|any|both|neither|either|each|of)( of)?( the)? (above|below|previous|preceding|foregoing|following)",
        "(all|none|both|neither) of (these|them)",
        "the (above|former|latter)|(above|below)[.]?$|(first|last) (two|three)",
        "(first|second|third|fourth|last|previous|preceding|next|above) (option|choice|answer)s?",
        "(option|choice|answer)s? [(]?[a-z1-9]",
    ];
    let others = "anteriores|anteriors|acima|ci-dessus|précédentes|precedenti|oben genannt|obigen|bovenstaande|powyższ|\
                  yukarıdaki|di atas|вышепереч|вышеуказ|перечисленн|以上|上述|上記|위의|उपर्युक्त|उपरोक्त|ما سبق";
    Regex::new(&format!(r"(?-u:\b)(?:{})(?:$|[^a-z0-9])|{others}", english.join("|"))).unwrap()
});

#[derive(Default)]
pub(super) struct Options {
    pub texts: Vec<String>,
    /// What the row itself calls each one. Empty if it does not.
    pub labels: Vec<String>,
    /// Whether the row lists them in another order than their labels.
    pub were_reordered: bool,
}

impl Options {
    pub fn read(value: Value) -> Result<Self, String> {
        let (labels, items) = match value {
            Value::Null => return Ok(Self::default()),
            Value::String(text) => return Self::read(split(text.trim())?),
            Value::Array(items) if !items.is_empty() && items.iter().all(is_labelled) => {
                items.into_iter().map(|mut item| (item["label"].take(), item["text"].take())).unzip()
            }
            Value::Array(items) => (Vec::new(), items),
            Value::Object(fields) => columns_of(fields)?,
            other => return Err(format!("the choices must be a list, not `{other}`")),
        };
        if items.iter().any(|item| item.is_array() || item.is_object()) {
            return Err("each of the choices must be text, or a map of `label` and `text`".into());
        }
        let trimmed = |values: Vec<Value>| Vec::from_iter(values.into_iter().map(|v| text_of(v).trim().to_owned()));
        let (mut labels, mut texts) = (trimmed(labels), trimmed(items));
        texts.truncate(texts.iter().rposition(|text| !text.is_empty()).map_or(0, |last| last + 1));
        labels.truncate(texts.len());
        if let Some(blank) = texts.iter().position(String::is_empty) {
            return Err(format!("choice {} is empty, and a later one is not", blank + 1));
        }
        if let Some((own, bare)) = without_labels(&texts).filter(|(own, _)| labels.is_empty() || labels == *own) {
            (labels, texts) = (own, bare);
        }
        if !labels.is_empty() && !are_in_sequence(&labels) {
            return Err(format!("the choices' labels `{}` do not count from A, 0 or 1", excerpt(&labels.join(", "))));
        }
        let were_reordered = !labels.is_sorted_by_key(|label| rank(label));
        if were_reordered {
            let mut pairs: Vec<_> = labels.into_iter().zip(texts).collect();
            pairs.sort_by_key(|(label, _)| rank(label));
            (labels, texts) = pairs.into_iter().unzip();
        }
        Ok(Self { texts, labels, were_reordered })
    }

    /// Whether an option would mean something else in another order.
    pub fn refer_to_positions(&self) -> bool {
        let count = self.texts.len();
        let refers = |text: &String| {
            let words = Vec::from_iter(text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|w| !w.is_empty()));
            let is_plain = !text.contains(|c: char| c.is_alphabetic() && !c.is_ascii());
            let is_position = |word: &str| rank(word).is_some_and(|(_, from_one)| (1..=count).contains(&from_one));
            let (positions, others): (Vec<&str>, Vec<&str>) = words.iter().partition(|word| is_position(word));
            let capitals = positions.iter().filter(|word| word.starts_with(char::is_uppercase)).count();
            let has_letter = positions.iter().any(|word| word.starts_with(char::is_alphabetic));
            let is_only_positions = is_plain && !positions.is_empty() && others.iter().all(|word| is_joining(word));
            capitals > 1
                || (is_only_positions && (has_letter || !others.is_empty()))
                || REFERS_TO_OTHERS.is_match(&text.to_lowercase())
        };
        self.texts.iter().any(refers)
    }
}

/// Whether a question has each of the options after a label.
pub(super) fn are_listed_in(question: &str, texts: &[String]) -> bool {
    let after_labels: Vec<_> = LABEL_WITHIN.find_iter(question).take(1000).map(|at| &question[at.end()..]).collect();
    texts.iter().all(|text| after_labels.iter().any(|rest| rest.starts_with(text)))
}

fn is_joining(word: &str) -> bool {
    JOINING_WORDS.iter().any(|known| known.eq_ignore_ascii_case(word))
}

fn is_labelled(item: &Value) -> bool {
    item.get("label").is_some() && item.get("text").is_some()
}

/// The labels and texts of `{label: […], text: […]}` or of `{A: …, B: …}`.
fn columns_of(mut fields: Map<String, Value>) -> Result<(Vec<Value>, Vec<Value>), String> {
    match (fields.get("label"), fields.get("text")) {
        (Some(Value::Array(labels)), Some(Value::Array(texts))) if labels.len() == texts.len() => {
            Ok((labels.clone(), texts.clone()))
        }
        _ if fields.keys().all(|key| rank(key).is_some()) => {
            fields.sort_keys();
            Ok(fields.into_iter().map(|(label, text)| (Value::from(label), text)).unzip())
        }
        _ => Err(format!(
            "the choices must be a list, not `{}`; name the list, as in `choices: row.choices.text`",
            excerpt(&Value::Object(fields).to_string())
        )),
    }
}

/// Whether a label is a letter, and its place: `A` and `1` are 1.
fn rank(label: &str) -> Option<(bool, usize)> {
    match without_marks(label).as_bytes() {
        [letter] if letter.is_ascii_alphabetic() => Some((true, usize::from(letter.to_ascii_lowercase() - b'a') + 1)),
        _ => without_marks(label).parse().ok().map(|number| (false, number)),
    }
}

/// In any order.
fn are_in_sequence(labels: &[String]) -> bool {
    let mut ranks: Vec<_> = labels.iter().map(|label| rank(label)).collect();
    ranks.sort_unstable();
    let Some(Some((is_letter, first @ (0 | 1)))) = ranks.first().copied() else { return false };
    ranks.into_iter().zip(first..).all(|(rank, expected)| rank == Some((is_letter, expected)))
}

/// The label that the text opens with, and the rest. In `(1) and (2)` and `A.D. 79` it is no label.
pub(super) fn labelled(text: &str) -> Option<(&str, &str)> {
    let found = LABEL_FIRST.captures(text)?;
    let (label, rest) = (found.iter().skip(1).flatten().next()?.as_str(), &text[found.get(0)?.end()..]);
    let goes_on =
        rest.split([' ', ',', '(', ')']).all(|word| word.is_empty() || is_joining(word) || rank(word).is_some())
            && ["and", "or", "only", "alone", ","].contains(&rest.split(' ').next()?);
    let is_abbreviation = text.as_bytes().get(1..4).is_some_and(|next| matches!(next, [b'.', b'A'..=b'Z', b'.']));
    (!rest.is_empty() && !goes_on && !is_abbreviation).then_some((label, rest))
}

/// Only if every option has one, and they form a sequence.
fn without_labels(texts: &[String]) -> Option<(Vec<String>, Vec<String>)> {
    let parted = texts.iter().map(|text| labelled(text).map(|(label, rest)| (label.to_owned(), rest.to_owned())));
    let (labels, bare): (Vec<_>, Vec<_>) = parted.collect::<Option<_>>()?;
    are_in_sequence(&labels).then_some((labels, bare))
}

/// The list or map that one text stands for.
fn split(text: &str) -> Result<Value, String> {
    let refuse = |cause: &str| Err(format!("{cause} in the choices `{}`; {SPLIT_HINT}", excerpt(text)));
    if let Some(options) = split_at_labels(text) {
        return Ok(options);
    } else if text.starts_with(['[', '{']) || text.starts_with("array(") || literal::opens_with_text(text) {
        return literal::parse(text).map_err(|cause| format!("the choices: {cause}"));
    } else if text.starts_with(['"', '\''])
        && let Ok(quoted) = literal::parse(&format!("[{text}]"))
    {
        return Ok(quoted);
    }
    let pieces: Vec<_> = match Vec::from_iter(SEPARATORS.into_iter().filter(|mark| text.contains(*mark)))[..] {
        [] => {
            let is_whole = |word: &str| word.chars().count() == 1 || word.parse::<f64>().is_ok();
            if !text.split_whitespace().all(|word| is_whole(word) && word.contains(char::is_alphanumeric)) {
                return refuse("no comma, semicolon, bar or line break ends an option");
            }
            text.split_whitespace().collect()
        }
        [separator] => text.split(separator).collect(),
        [first, second, ..] => return refuse(&format!("either {first:?} or {second:?} could end an option")),
    };
    let is_balanced = |piece: &&str| {
        let count = |marks: &[char]| piece.matches(marks).count();
        count(&['(', '[', '{']) <= count(&[')', ']', '}']) && count(&['"']) % 2 == 0
    };
    // As in `1,000, 2,000`, `1,250,2,500` and `1 000`.
    let later = || pieces.iter().skip(1).filter(|piece| !piece.is_empty());
    let is_uneven = text.contains(", ") && later().any(|piece| !piece.starts_with(' '));
    let digits = |piece: &str| piece.chars().filter(char::is_ascii_digit).count();
    let may_be_one = |pair: &&[&str]| (1..3).contains(&digits(pair[0])) && digits(pair[1]) == 3;
    let has_thousands =
        later().any(|piece| piece.starts_with("000")) || pieces.windows(2).filter(may_be_one).count() > 1;
    let cuts_number = has_thousands && !text.contains(['\n', '\t', '|', ';']) && !text.contains(", ");
    if is_uneven || cuts_number || !pieces.iter().all(is_balanced) {
        return refuse("not every separator ends an option");
    }
    Ok(pieces.into_iter().collect())
}

/// For `A) red B) green`, whatever stands between the options.
fn split_at_labels(text: &str) -> Option<Value> {
    let found: Vec<_> = LABEL_WITHIN.captures_iter(text).take(100).collect();
    let places: Vec<_> = found.iter().filter_map(|label| label.get(0)).collect();
    let labels: Vec<_> =
        found.iter().filter_map(|label| Some(label.iter().skip(1).flatten().next()?.as_str().to_owned())).collect();
    let ends = places.iter().skip(1).map(regex::Match::start).chain([text.len()]);
    let options = labels
        .iter()
        .zip(places.iter().zip(ends))
        .map(|(label, (place, end))| (label.clone(), text[place.end()..end].into()));
    (places.len() > 1 && places[0].start() == 0 && are_in_sequence(&labels)).then(|| Value::Object(options.collect()))
}
