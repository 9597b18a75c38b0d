//! Finds the places where a reply says that its answer is, such as `\boxed{}`, `ANSWER:` and "the answer is".

use std::ops::Range;

use super::markup::Stripped;
use super::{re, tail};

/// A mark takes precedence over those of lower ranks, wherever they are.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// "The answer would be", or "if so, the answer is".
    Tentative,
    /// "The answer is".
    Stated,
    /// `ANSWER:`, `####`, a box, "the final answer is", or "wait, the answer is".
    Firm,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Box,
    Label,
    Phrase,
}

pub struct Mark<'a> {
    pub rank: Rank,
    pub form: Form,
    /// All that is in a box. For another mark, the rest of its line, or else the next line that holds anything.
    pub text: &'a str,
    /// Where `text` ends.
    pub end: usize,
    /// Whether it starts the reply or follows a question, so that it may be only the heading of the working.
    pub opens_reply: bool,
}

/// Whether the text ends inside a clause such as "I don't think that…".
pub fn is_doubted(before: &str) -> bool {
    re!(r"(?i-u:(?:n't|not) (?:think|believe|say|mean|sure|true)|\bI doubt)(?: [a-zA-Z']+){0,5}[ (]*$")
        .find(tail(before))
        .is_some_and(|clause| !clause.as_str().contains(" but ") && !clause.as_str().contains(" so "))
}

/// The best first: by rank, and then the latest.
pub fn find(reply: &Stripped) -> Vec<Mark<'_>> {
    let mut marks = in_words(&reply.text);
    marks.extend(boxes(reply).into_iter().map(|range| Mark {
        rank: Rank::Firm,
        form: Form::Box,
        end: range.end,
        text: reply.text[range].trim(),
        opens_reply: false,
    }));
    // A box comes before the label whose line it is on.
    let start = |mark: &Mark| mark.text.as_ptr().addr();
    marks.sort_by_key(|mark| std::cmp::Reverse((mark.rank, start(mark), mark.form == Form::Box)));
    marks
}

/// `\boxed{1} or \boxed{2}` is one answer.
fn boxes(reply: &Stripped) -> Vec<Range<usize>> {
    let mut joined: Vec<Range<usize>> = Vec::new();
    for range in reply.boxes.iter().filter(|range| !reply.text[(*range).clone()].trim().is_empty()) {
        match joined.last_mut() {
            Some(last) if ["or", "and", ",", ", or", ", and"].contains(&reply.text[last.end..range.start].trim()) => {
                last.end = range.end;
            }
            _ => joined.push(range.clone()),
        }
    }
    joined
}

fn in_words(text: &str) -> Vec<Mark<'_>> {
    let marker = re!(r#"(?xim)
        (?: (?-u:\b) (?: answers? | (?: correct | best ) \ (?: option | choice ) | respuesta | resposta | risposta | réponse | antwort )
            | ответ | 答案 | 答え | 正解 | 정답 ) (?: \ (?: finale? | corr?e[ct]+[ae] ) )? ["'*]? \ ? [:=]
        | ^ answer \ -\x20
        | ^ [\#\ ]* (?: final\ )? answer \ * \r? $
        | \#\#\#\# \ * -? [0-9] [0-9.,/]* \ * \r? $
        | (?-u:\b) (?: answers? | options? | choices? | one | statement | letter ) (?: \ (?: here | choice | option | letter | (?: to | for ) \ (?: the | this | your ) \ [a-z]+ ) )?
            \ (?: is | are | (?: must | should | would | will ) \ be ) (?-u:\b)
        | (?-u:\b) (?: i | we ) (?: \ will | \ would | 'll | 'd )? \ (?: choose | select | pick | go\ with ) (?-u:\b)
        | 答案 [是为為] | [故以应] 选 | 答えは | 正解は | 정답은
        | (?: respuesta | resposta | risposta | réponse ) (?: \ (?: finale? | corr?e[ct]+[ae] ) )? \ (?: est? | é | è ) \x20
        | antwort\ (?: ist | lautet )"#);
    let found: Vec<_> = marker.find_iter(text).collect();
    let limits = found.iter().skip(1).map(regex::Match::start).chain([text.len()]);
    let (mut previous_end, mut is_corrected) = (0, false);
    let marks = found.iter().zip(limits).filter_map(|(marker, limit)| {
        let before = &text[..marker.start()];
        let since_previous = &before[std::mem::replace(&mut previous_end, marker.end())..];
        is_corrected |= re!(r"(?i-u)\b(?:wait|actually|mistake|correction)\b").is_match(since_previous);
        let (rank, form) = classify(tail(before), marker.as_str())?;
        is_corrected &= rank != Rank::Firm;
        let rank = if rank == Rank::Stated && is_corrected { Rank::Firm } else { rank };
        let start =
            if marker.as_str().contains(|c: char| c.is_ascii_digit()) { marker.start() + 4 } else { marker.end() };
        let rest = text[start..limit]
            .trim_start_matches(|character: char| character.is_whitespace() || ":*_".contains(character));
        let line = rest.lines().next().unwrap_or_default().trim_end();
        // Steps or options follow. Within one line, the `F.` of "C. John F. Kennedy" is no option.
        let is_list = text[start..limit - rest.len()].contains('\n')
            && re!(r"^(?:1\. |\(?[A-Z][.)] .*\n\s*\(?[A-Z][.)] |\(?[A-Z]\) .* \(?[A-Z]\) |A\. .* B\. .* C\. )")
                .is_match(rest);
        let opens_reply =
            (before.len() < 8 && !before.contains(char::is_alphanumeric)) || tail(before).trim_end().ends_with('?');
        (!is_list).then(|| Mark { rank, form, text: line, end: limit - rest.len() + line.len(), opens_reply })
    });
    marks.collect()
}

/// The word before tells "the correct answer is" from "a wrong answer is", which is no mark.
fn classify(before: &str, marker: &str) -> Option<(Rank, Form)> {
    let before = before.trim_end_matches([' ', '*', '_']);
    let previous = before[before.trim_end_matches(|c: char| c.is_ascii_alphabetic()).len()..].to_ascii_lowercase();
    let words = marker.trim().to_ascii_lowercase();
    let is_correct = ["final", "correct", "right", "best"].contains(&previous.as_str());
    let is_fitting = ["closest", "likely", "appropriate", "accurate", "suitable"].contains(&previous.as_str());
    let is_own = ["", "the", "my", "our", "so", "thus", "hence", "therefore"].contains(&previous.as_str());
    if words.ends_with([':', '=', '-']) || words.starts_with('#') || words.ends_with("answer") {
        let is_anothers = ["this", "that", "your", "wrong", "incorrect", "other"].contains(&previous.as_str());
        let is_firm = is_correct || previous.is_empty() || marker.starts_with(['#', 'A']);
        let rank = if is_firm && !words.ends_with('=') { Rank::Firm } else { Rank::Stated };
        return (!is_anothers).then_some((rank, Form::Label));
    }
    let is_supposed = re!(r"(?i-u:\b(?:if|whether|suppose|assume)\b)[^.\n]*$").is_match(before);
    let rank = match words.split(['\'', ' ']).next() {
        _ if is_doubted(before) => return None,
        Some("i" | "we") => Rank::Tentative,
        Some("answer" | "answers") if !(is_correct || is_fitting || is_own) => return None,
        Some("option") if words.contains("letter") => Rank::Stated,
        Some("option" | "options" | "choice" | "choices" | "one" | "statement" | "letter")
            if !(is_correct || is_fitting) =>
        {
            return None;
        }
        _ if is_supposed || words.ends_with("would be") => Rank::Tentative,
        _ if previous == "final" => Rank::Firm,
        _ => Rank::Stated,
    };
    Some((rank, Form::Phrase))
}
