//! Decides which number a reply gives as its answer: the one that it marks, or else its last.

use super::marks::{self, Form, Mark, Rank};
use super::markup::{Stripped, strip};
use super::number::Number;
use super::numeral::{self, Numeral};
use super::re;

const NO_NUMBER: &str = "the output gives no number";
const NOT_ONE: &str = "the answer is an expression, a range or a list, and not one number";

pub struct Reading {
    pub written: String,
    /// More than one where the reply states one quantity in two ways, as in `1/3 ≈ 0.33`.
    values: Vec<Number>,
    /// The word of `1.8 billion`, and the number without it.
    scaled: Option<(String, Number)>,
}

/// The error says why there is no answer.
type Read = Result<Reading, &'static str>;

impl Reading {
    /// `asks_in` says whether the question uses a word such as "million", which may then be the answer's unit.
    pub fn is(&self, target: &Number, asks_in: impl Fn(&str) -> bool) -> bool {
        self.values.contains(target) || self.scaled.as_ref().is_some_and(|(word, bare)| bare == target && asks_in(word))
    }
}

pub fn answer(reply: &str) -> Read {
    let reply = strip(reply);
    marked(&reply)
        .or_else(|| in_bold(&reply))
        .or_else(|| on_first_line(&reply.text))
        .or_else(|| last(&reply.text))
        .unwrap_or(Err(NO_NUMBER))
}

/// A target is one number, with any unit, or a worked solution that firmly marks one.
pub fn target(text: &str) -> Option<Number> {
    let target = strip(text);
    let marks = marks::find(&target);
    let text = marks.first().filter(|mark| mark.rank == Rank::Firm).map_or(target.text.as_str(), |mark| mark.text);
    let mut numerals = quantities(text);
    let only = numerals.next().filter(|only| !only.is_part_of_expression() && !only.has_decimal_comma())?;
    numerals.next().is_none().then(|| only.value())?
}

fn quantities(text: &str) -> impl Iterator<Item = Numeral<'_>> {
    numeral::all(text).filter(|numeral| !numeral.is_part_of_name())
}

fn marked(reply: &Stripped) -> Option<Read> {
    let last_digit = reply.text.rfind(|character: char| character.is_ascii_digit());
    let marks = marks::find(reply);
    let retraction = re!(r"(?i-u)\b(?:wait,? no|(?:that|this)(?:'s| is) (?:wrong|incorrect)|I made a mistake)\b");
    // A mark that the reply takes back does not beat the numbers after that.
    let retractions = retraction.find_iter(&reply.text).map(|words| words.start());
    let retracted = retractions.take_while(|at| Some(*at) < last_digit).last().unwrap_or(0);
    let mut marks = marks.iter().filter(|mark| mark.rank > Rank::Tentative && mark.end - mark.text.len() >= retracted);
    marks.find_map(|mark| read_mark(mark, last_digit.is_some_and(|at| at >= mark.end)))
}

/// `None` where the mark turns out to introduce something else than the answer.
fn read_mark(mark: &Mark, numbers_follow: bool) -> Option<Read> {
    if mark.form == Form::Box {
        // Here `!` is a factorial, and a second number is no explanation, as in "3 hours 20 minutes".
        let result = clause(mark.text).rsplit(['=', '≈']).next().unwrap_or_default();
        if result.ends_with('!') || (quantities(result).count() > 1 && !result.contains(" or ")) {
            return Some(Err(NOT_ONE));
        }
        return leading(mark.text).or_else(|| last(mark.text)).or(Some(Err(NO_NUMBER)));
    }
    if mark.opens_reply && numbers_follow && clause(mark.text).contains('=') {
        return None;
    }
    let is_conclusion = mark.rank == Rank::Firm && mark.form == Form::Label && !mark.opens_reply;
    leading(mark.text).or_else(|| {
        // After `ANSWER: unknown`, a number in the working is not the answer.
        let declines = !numbers_follow && !mark.text.is_empty();
        is_conclusion
            .then(|| last(sentence(mark.text)).or(declines.then(|| last(mark.text).unwrap_or(Err(NO_NUMBER)))))?
    })
}

/// The last bold text with a number, if it starts with that number or is a sentence, and is no heading or step.
fn in_bold(reply: &Stripped) -> Option<Read> {
    let has_digit = |text: &str| text.contains(|character: char| character.is_ascii_digit());
    let range = reply.bold.iter().rfind(|range| has_digit(&reply.text[(*range).clone()]))?;
    let (before, bold, after) = (&reply.text[..range.start], &reply.text[range.clone()], &reply.text[range.end..]);
    let is_heading = bold.ends_with(':')
        || after.starts_with(':')
        || re!(r"^[0-9]+[.)] ").is_match(&reply.text[range.start..])
            && (before.is_empty() || before.ends_with(['\n']) || before.ends_with("# "));
    let is_step = before.contains('=') && after.contains('=');
    if is_heading || is_step {
        return None;
    }
    if bold.strip_suffix('.').is_some_and(|words| !words.contains(':') && sentence(words) == words) {
        return last(bold).filter(Result::is_ok);
    }
    leading(bold)?.ok()?;
    leading(reply.text[range.start..].lines().next()?).filter(Result::is_ok)
}

/// A number alone on the first line, with a paragraph or a labelled line after it.
fn on_first_line(text: &str) -> Option<Read> {
    leading(&re!(r"^\s*(-?[0-9](?:[0-9.,/]*[0-9])?)%? *\r?\n(?:\r?\n\s*[A-Za-z(]|[A-Za-z]+:)").captures(text)?[1])
}

fn sentence(text: &str) -> &str {
    &text[..re!(r"[.!?] |。").find(text).map_or(text.len(), |end| end.start())]
}

fn clause(text: &str) -> &str {
    let end = re!(r"[.;!?,] |。| \([a-zA-Z]| (?:because|since|as|when|if|where|at|for|with|which|and|so) ");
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
    let is_listed = next.is_some_and(|next| {
        let ends = re!(r#"^%?(?:[,.;)"]|$| or | and )"#).is_match(next.after());
        ends && [",", ";", "and", "to", "&"].contains(&between(numeral, next))
    });
    Some(if is_listed { Err(NOT_ONE) } else { read(&numerals, index) })
}

/// The last number, apart from citations, denials, a confidence and a closing remark in brackets.
fn last(text: &str) -> Option<Read> {
    let numerals: Vec<Numeral> = numeral::all(text).collect();
    let last_of = |numerals: &[Numeral]| {
        let is_aside = |numeral: &Numeral| {
            let before = numeral.before();
            [" not ", " out of ", "onfidence: "].iter().any(|words| before.ends_with(words))
                || (before.len() > 1 && before.ends_with('[') && numeral.after().starts_with(']'))
        };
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
    Ok(Reading { written: numeral.written().into(), values, scaled })
}

/// The value of `other`, if it is the same quantity: a fraction and its rounded decimal, or a share and its percentage.
fn restatement(one: &Numeral, other: &Numeral) -> Option<Number> {
    let share = |numeral: &Numeral| numeral.value()?.shifted(if numeral.after().starts_with('%') { -2 } else { 0 });
    let (first, second) = (share(one)?, share(other)?);
    let is_same = first == second || (one.is_fraction() != other.is_fraction() && first.is_near(&second));
    other.value().filter(|_| is_same && !other.is_part_of_expression())
}
