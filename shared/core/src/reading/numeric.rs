//! Decides which number a reply gives as its answer: the one that it marks, or else its last.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Once;

use super::marks::{self, Form, Rank};
use super::markup::{Stripped, strip};
use super::number::{Number, is_plain};
use super::numeral::{self, Numeral};
use super::working::Working;
use super::{re, tail};

const NO_NUMBER: &str = "the output gives no number";
const NOT_ONE: &str = "the answer is an expression, a range or a list, and not one number";

pub struct Reading {
    pub written: String,
    /// More than one where the reply states one quantity in two ways, as in `1/3 ≈ 0.33`.
    values: Vec<Number>,
    /// The word of `1.8 billion`, and the number without it.
    scaled: Option<(String, Number)>,
    /// Where it ends, in the text that it was read from.
    end: usize,
}

/// The error says why there is no answer.
type Read = Result<Reading, &'static str>;

impl Reading {
    /// `asks_in` says whether the question uses a word such as "million", which may then be the answer's unit.
    pub fn is(&self, target: &Number, asks_in: impl Fn(&str) -> bool) -> bool {
        self.values.contains(target) || self.scaled.as_ref().is_some_and(|(word, bare)| bare == target && asks_in(word))
    }
}

/// `question` tells the numbers that were given from the one that was found.
pub fn answer(reply: &str, question: &str) -> Read {
    let reply = strip(reply);
    marked(&reply, question)
        .or_else(|| in_bold(&reply, question))
        .or_else(|| on_first_line(&reply.text))
        .or_else(|| last(&reply.text))
        .unwrap_or(Err(NO_NUMBER))
}

/// Compiles the usual patterns on another thread, so that the first replies need not wait for that.
pub fn warm_up() {
    static ONCE: Once = Once::new();
    let read = || ["It takes 2 + 2 = 4 days.", "The answer is 4."].map(|reply| answer(reply, "").is_ok());
    ONCE.call_once(|| drop(std::thread::Builder::new().spawn(read)));
}

/// A target is one number, with any unit, or a worked solution that firmly marks one.
pub fn target(text: &str) -> Option<Number> {
    if is_plain(text) {
        return Number::from_digits(text);
    }
    let target = strip(text);
    let marks = marks::find(&target);
    let text = marks.first().filter(|mark| mark.rank == Rank::Firm).map_or(target.text.as_str(), |mark| mark.text);
    let mut numerals = quantities(text);
    let only = numerals.next().filter(|only| only.stands_alone() && !only.has_decimal_comma())?;
    (numerals.next().is_none() && !opens_with_bound(text)).then(|| only.value())?
}

fn quantities(text: &str) -> impl Iterator<Item = Numeral<'_>> {
    numeral::all(text).filter(|numeral| !numeral.is_part_of_name())
}

/// Inside a sentence these words may well introduce the answer, as in "she needs at least 3".
fn opens_with_bound(text: &str) -> bool {
    re!(r"^(?i-u:at least|at most|up to|over|under|above|below|from [0-9.,]+ to) -?[0-9.,]+(?:%| [a-z]+)?\.?$")
        .is_match(text)
}

fn marked(reply: &Stripped, question: &str) -> Option<Read> {
    let last_digit = reply.text.rfind(|character: char| character.is_ascii_digit());
    let marks = marks::find(reply);
    let retraction = re!(r"(?i-u)\b(?:wait,? no|(?:that|this)(?:'s| is) (?:wrong|incorrect)|I made a mistake)\b");
    // A mark that the reply takes back does not beat the numbers after that.
    let retractions = retraction.find_iter(&reply.text).map(|words| words.start());
    let retracted = retractions.take_while(|at| Some(*at) < last_digit).last().unwrap_or(0);
    let mut marks = marks.iter().filter(|mark| mark.rank > Rank::Tentative && mark.end - mark.text.len() >= retracted);
    let rest = OnceCell::new();
    marks.find_map(|mark| {
        let (start, is_label) = (mark.end - mark.text.len(), mark.form == Form::Label);
        if mark.form == Form::Box {
            return Some(in_box(reply, start..mark.end, question));
        } else if opens_with_bound(mark.text) {
            return Some(Err(NOT_ONE));
        }
        let is_conclusion = mark.rank == Rank::Firm && is_label && !mark.opens_reply;
        let opening = leading(mark.text);
        if opening.is_some() && (is_conclusion || !is_label || is_just_a_number(clause(mark.text))) {
            return opening;
        }
        let read = opening.or_else(|| after_lead_in(mark.text, &reply.text[mark.end..]));
        let read = read.or_else(|| in_sentence(reply, start..start + sentence(mark.text).len(), question));
        if is_conclusion {
            // After `ANSWER: unknown`, a number in the working is not the answer.
            let declines = last_digit.is_none_or(|at| at < mark.end) && !mark.text.is_empty();
            return read.or_else(|| declines.then(|| last(mark.text).unwrap_or(Err(NO_NUMBER))));
        }
        // Any other mark may only open the working.
        let end = read.as_ref()?.as_ref().map_or(start + clause(mark.text).len(), |reading| start + reading.end);
        read.filter(|_| !rest.get_or_init(|| working(&reply.text)).goes_on_after(end))
    })
}

/// The number on a later line, where a sentence leads up to it, as in "The 3 shirts cost:", and no other line has one.
fn after_lead_in(line: &str, later: &str) -> Option<Read> {
    if !line.ends_with(':') || sentence(line) != line {
        return None;
    }
    let mut with_digits = later.lines().filter(|line| line.contains(|character: char| character.is_ascii_digit()));
    let only = with_digits.next().filter(|_| with_digits.next().is_none())?;
    // After "He pays $24 for:", "3 shirts at $8 each" explains an answer that was already given.
    let is_unfinished = re!(r"\b(?:is|are|be|was|were|equals|costs?)\W*$").is_match(line);
    if !is_unfinished && !only.contains(['=', '≈']) && re!("[0-9][0-9.,/]*").find_iter(only).count() > 1 {
        return None;
    }
    // Its end is counted from the start of the marked line.
    let offset = line.len() + later.find(only)?;
    leading(only).map(|read| read.map(|reading| Reading { end: offset + reading.end, ..reading }))
}

/// With a short unit, such as "dollars per day".
fn is_just_a_number(text: &str) -> bool {
    re!(r"^[^0-9=]*[0-9](?:[0-9.,/ ]*[0-9])?[^0-9 ]*(?: square| cubic)?(?: [^0-9 ]+)?(?: old| (?:per|a|an|each|in) [a-z]+)?\.?$").is_match(text)
}

fn in_box(reply: &Stripped, range: Range<usize>, question: &str) -> Read {
    let text = &reply.text[range.clone()];
    // Here `!` is a factorial, and a second number is no explanation.
    let result = clause(text).rsplit(['=', '≈']).next().unwrap_or_default();
    if result.ends_with('!') || (quantities(result).count() > 1 && !result.contains(" or ")) || opens_with_bound(text) {
        return Err(NOT_ONE);
    }
    leading(text).or_else(|| in_sentence(reply, range, question)).unwrap_or(Err(NO_NUMBER))
}

/// Of a sentence's numbers, one in bold comes first, then one that the question does not give, then one that follows no
/// preposition or article, and then the last.
fn in_sentence(reply: &Stripped, range: Range<usize>, question: &str) -> Option<Read> {
    let numerals: Vec<Numeral> = quantities(&reply.text[range.clone()]).collect();
    let given = OnceCell::new();
    let given = || {
        given.get_or_init(|| numeral::all(&strip(question).text).filter_map(|it| it.value()).collect::<HashSet<_>>())
    };
    let circumstance = re!(
        r"(?x) (?-u:\b) (?i-u: in | on | at | for | of | from | with | after | over | per | the | all | his | her | their
        | to\ [a-z]+ | by\ [a-z]+ing | step | day | week ) \ $"
    );
    let standing = |numeral: &Numeral| {
        let (at, before) = (range.start + numeral.range.start, tail(numeral.before()));
        let bold = reply.bold.get(reply.bold.partition_point(|bold| bold.end <= at));
        let is_result = before.trim_end().ends_with(['=', '≈']);
        let is_new = is_result || numerals.len() == 1 || numeral.value().is_none_or(|value| !given().contains(&value));
        let is_remark = before.rfind(" (") > before.rfind(')');
        let is_main = !circumstance.is_match(before) || re!(r"(?:total of|to be) $").is_match(before);
        (bold.is_some_and(|bold| bold.contains(&at)), is_new, is_main && !is_remark)
    };
    let candidates = numerals.iter().enumerate().filter(|(_, numeral)| !is_aside(numeral));
    let (index, numeral) = candidates.max_by_key(|(_, numeral)| standing(numeral))?;
    Some(if numeral.stands_alone() { read(&numerals, index) } else { Err(NOT_ONE) })
}

fn working(text: &str) -> Working {
    let last = quantities(text).filter(|numeral| !is_aside(numeral)).last();
    Working::before_last_number(&text[..last.map_or(0, |last| remark_start(&last).unwrap_or(last.range.start))])
}

/// The last bold text with a number, if it starts with that number or is a sentence, and is no heading or step.
fn in_bold(reply: &Stripped, question: &str) -> Option<Read> {
    let has_digit = |text: &str| text.contains(|character: char| character.is_ascii_digit());
    let range = reply.bold.iter().rfind(|range| has_digit(&reply.text[(*range).clone()]))?;
    let (before, bold, after) = (&reply.text[..range.start], &reply.text[range.clone()], &reply.text[range.end..]);
    let opens_line = before.is_empty() || before.ends_with('\n') || before.ends_with("# ");
    let is_heading = bold.ends_with(':')
        || after.starts_with(':')
        || opens_line && re!(r"^(?:[0-9]+[.)] |[A-Z][a-z]+ [0-9]+(?:[.:\n]| -))").is_match(&reply.text[range.start..]);
    // A bold line that opens the reply is its answer, and the rest explains it.
    let is_first_line = before.trim().is_empty() && after.trim_start_matches(['.', ' ', '\r']).starts_with('\n');
    let is_step = if is_first_line {
        bold.contains('=') && after.contains('=')
    } else {
        working(&reply.text).goes_on_after(range.end)
    };
    if is_heading || is_step {
        return None;
    }
    if bold.strip_suffix('.').is_some_and(|words| !words.contains(':') && sentence(words) == words) {
        return in_sentence(reply, range.clone(), question).filter(Result::is_ok);
    }
    leading(bold)?.ok()?;
    let line = reply.text[range.start..].lines().next()?;
    // What precedes the bold text may make it a part of something, as in "more than **3**".
    let numeral = quantities(&reply.text).find(|numeral| numeral.range.start >= range.start)?;
    leading(line).filter(|read| read.is_ok() && (bold.contains('=') || !numeral.is_part_of_expression()))
}

/// A number alone on the first line, with a paragraph or a labelled line after it.
fn on_first_line(text: &str) -> Option<Read> {
    leading(&re!(r"^\s*(-?[0-9](?:[0-9.,/]*[0-9])?)%? *\r?\n(?:\r?\n\s*[A-Za-z(]|[A-Za-z]+:)").captures(text)?[1])
}

fn sentence(text: &str) -> &str {
    let is_title =
        |at: usize| matches!(text[..at].rsplit([' ', '*']).next(), Some("Mr" | "Mrs" | "Ms" | "Dr" | "Prof" | "St"));
    let mut ends = re!(r"[.!?] |。").find_iter(text).map(|end| end.start());
    &text[..ends.find(|at| !is_title(*at)).unwrap_or(text.len())]
}

fn clause(text: &str) -> &str {
    let end = re!(r#"[.;!?,] |,"|。| \([a-zA-Z]| (?:because|since|as|when|if|where|at|for|with|which|and|so) "#);
    &text[..end.find(text).map_or(text.len(), |end| end.start())]
}

/// The number that a text starts with, or that its opening equation ends in.
fn leading(text: &str) -> Option<Read> {
    let numerals: Vec<Numeral> = quantities(text).collect();
    let clause = clause(text);
    let equals = clause.rfind(['=', '≈']).filter(|at| numerals.last().is_some_and(|last| last.range.start > *at));
    let (from, index) = equals.map_or((0, 0), |at| (at, numerals.partition_point(|numeral| numeral.range.start < at)));
    let lead = text.get(from..numerals.get(index)?.before().len())?;
    let qualifiers = re!(
        r"(?i-u)^(?:about|approx|approximately|around|roughly|exactly|just|equal|to|then|therefore|thus|indeed|still|us|usd|rs|sqrt|pi)$"
    );
    let mut words = re!(r"\\?\p{L}{2,}").find_iter(lead).map(|word| word.as_str());
    if !words.all(|word| word.starts_with('\\') || qualifiers.is_match(word)) {
        return None;
    }
    let (numeral, next) = (&numerals[index], numerals.get(index + 1));
    // In "3 tanks take 18 hours" the first number is only the subject.
    if next.is_some_and(|next| {
        re!(r"^[a-z ]+ (?:take|need|cost|make|hold|weigh|earn|use)s?$").is_match(between(numeral, next))
    }) {
        return None;
    }
    let is_listed = next.is_some_and(|next| {
        let ends = re!(r#"^%?(?:[,.;)"]|$| or | and )"#).is_match(next.after());
        ends && [",", ";", "and", "to", "&"].contains(&between(numeral, next))
    });
    Some(if is_listed || !numeral.stands_alone() { Err(NOT_ONE) } else { read(&numerals, index) })
}

/// The last number, apart from citations, denials, a confidence and a closing remark in brackets.
fn last(text: &str) -> Option<Read> {
    let numerals: Vec<Numeral> = numeral::all(text).collect();
    let last_of = |numerals: &[Numeral]| {
        let is_quantity = |numeral: &Numeral| !numeral.is_part_of_name();
        numerals.iter().rposition(|numeral| is_quantity(numeral) && !is_aside(numeral))
    };
    let index = last_of(&numerals)?;
    let outside = remark_start(&numerals[index]).and_then(|open| {
        let earlier = last_of(&numerals[..numerals.partition_point(|numeral| numeral.range.start < open)])?;
        let gap = text.get(numerals[earlier].range.end..open)?;
        let is_outside = remark_start(&numerals[earlier]).is_none();
        (is_outside && !gap.contains(['\n', '=']) && sentence(gap) == gap && !numerals[earlier].is_part_of_expression())
            .then_some(earlier)
    });
    let index = outside.unwrap_or(index);
    Some(read(&numerals, restated_result(text, &numerals[..=index]).unwrap_or(index)))
}

fn is_aside(numeral: &Numeral) -> bool {
    let before = numeral.before();
    [" not ", " out of ", "onfidence: "].iter().any(|words| before.ends_with(words))
        || before == "not "
        || (before.len() > 1 && before.ends_with('[') && numeral.after().starts_with(']'))
        || marks::is_doubted(before)
}

/// In "60 / 20 = 3. So 3 vans carry the 60 boxes" the closing sentence gives the last equation's result, and then only
/// repeats a number that the working started from.
fn restated_result(text: &str, numerals: &[Numeral]) -> Option<usize> {
    let (last, earlier) = numerals.split_last()?;
    let result = numerals.iter().rposition(|numeral| numeral.before().trim_end().ends_with('='))?;
    let (value, repeated) = (earlier.get(result)?.value()?, last.written());
    let stated = result + earlier[result..].iter().rposition(|numeral| numeral.value().as_ref() == Some(&value))?;
    let link = text.get(numerals[stated].range.end..last.range.start)?;
    let is_one_clause = !re!(r"[.,;:!?]\s|\n| (?:so|and|but|is|are|leaves|leaving|gives) ").is_match(link);
    let is_repeated = earlier[..result].iter().any(|numeral| numeral.written() == repeated);
    (is_one_clause && is_repeated && !numerals[stated].is_part_of_expression()).then_some(stated)
}

/// Where the round brackets open that the numeral is in.
fn remark_start(numeral: &Numeral) -> Option<usize> {
    let before = numeral.before();
    let open = before.rfind(['(', ')', '\n']).filter(|at| before[*at..].starts_with('('))?;
    before[..open].ends_with(' ').then_some(open)
}

fn between<'a>(first: &Numeral<'a>, second: &Numeral<'a>) -> &'a str {
    second.before().get(first.range.end..).unwrap_or_default().trim_matches([' ', '%', '('])
}

fn read(numerals: &[Numeral], index: usize) -> Read {
    let numeral = &numerals[index];
    let value = numeral.value().filter(|_| !numeral.is_part_of_expression()).ok_or(NOT_ONE)?;
    let mut values = vec![value];
    let previous = index.checked_sub(1).map(|at| (&numerals[at], between(&numerals[at], numeral)));
    let next = numerals.get(index + 1).map(|next| (next, between(numeral, next)));
    for (other, link) in previous.into_iter().chain(next) {
        let is_alternative = ["or", ", or"].contains(&link);
        if is_alternative || ["=", "≈"].contains(&link) {
            match restatement(numeral, other) {
                Some(value) => values.push(value),
                None if is_alternative => return Err(NOT_ONE),
                None => {}
            }
        }
    }
    let scaled =
        Some(numeral.scale_word().to_lowercase()).filter(|word| !word.is_empty()).zip(numeral.unscaled_value());
    Ok(Reading { written: numeral.written().into(), values, scaled, end: numeral.range.end })
}

/// The value of `other`, if it is the same quantity: a fraction and its rounded decimal, or a share and its percentage.
fn restatement(one: &Numeral, other: &Numeral) -> Option<Number> {
    let share = |numeral: &Numeral| numeral.value()?.shifted(if numeral.after().starts_with('%') { -2 } else { 0 });
    let (first, second) = (share(one)?, share(other)?);
    let is_same = first == second || (one.is_fraction() != other.is_fraction() && first.is_near(&second));
    other.value().filter(|_| is_same && !other.is_part_of_expression())
}
