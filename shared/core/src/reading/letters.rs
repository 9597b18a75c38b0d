//! Decides which options of a multiple-choice question a reply chooses.

use std::collections::BTreeSet;

use super::marks::{self, Form, Rank};
use super::markup::{Stripped, strip};
use super::{re, tail};

pub type Letters = BTreeSet<char>;

const NO_LETTER: &str = "the output names no option as its answer";
const UNDECIDED: &str = "the answer leaves several options open";

/// The error says why there is no answer.
type Read = Result<Letters, &'static str>;

/// The options' texts, without markup. There may be none, where the prompt letters them itself.
struct Options(Vec<String>);

pub fn answer(reply: &str, options: &[String]) -> Read {
    let reply = strip(reply);
    let options = Options(options.iter().map(|option| bare(&strip(option).text).to_owned()).collect());
    let marks = marks::find(&reply);
    // A boxed value is often the working's result, which the letter then follows.
    let (values, marks): (Vec<_>, Vec<_>) =
        marks.iter().partition(|mark| mark.form == Form::Box && options.letter(mark.text, false).is_none());
    let marked = marks.into_iter().chain(values).find_map(|mark| {
        let declines = mark.rank == Rank::Firm && re!(r"^\(?(?i-u:none|neither)(?-u:\b)").is_match(mark.text);
        options.leading(mark.text, mark.form == Form::Label).or(declines.then_some(Err(NO_LETTER)))
    });
    marked
        .or_else(|| options.called_correct(&reply.text))
        .or_else(|| options.set_apart(&reply))
        .or_else(|| options.concluded(&reply.text))
        .unwrap_or(Err(NO_LETTER))
}

/// `B`, `(b)`, `A,C` or `AC`.
pub fn target(text: &str) -> Option<Letters> {
    Some(positions_of_letters(text)?.into_iter().filter_map(|position| ('A'..='Z').nth(position)).collect())
}

fn bare(text: &str) -> &str {
    text.trim_matches(is_noise)
}

fn is_noise(character: char) -> bool {
    character.is_whitespace() || ".。*_\"'".contains(character)
}

/// What follows `start`, if the text starts with it as whole words, in any case.
fn after_words<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(start.len())?;
    (!start.is_empty() && head.eq_ignore_ascii_case(start) && !rest.starts_with(char::is_alphanumeric)).then_some(rest)
}

/// Whether the words on either side of an option say that it is not the answer.
fn is_rejected(before: &str, after: &str) -> bool {
    re!(r"(?i-u:\bnot|n't|\bcannot|\brules? out|\beliminates?)(?: be)?(?: option| choice)? \(?$").is_match(tail(before))
        || re!(r"^[^.,;\n]{0,40}?(?-u:\b)is(?: wrong| incorrect|(?: not|n't) (?:correct|right|the answer))")
            .is_match(after)
        || marks::is_doubted(before)
}

impl Options {
    fn text_of(&self, letter: char) -> Option<&str> {
        self.0.get(letter as usize - 'A' as usize).map(String::as_str)
    }

    fn has(&self, letter: char) -> bool {
        self.text_of(letter).is_some() || (self.0.is_empty() && letter <= 'J')
    }

    /// The one option whose text this is.
    fn named(&self, text: &str) -> Option<Letters> {
        let text = bare(text);
        let mut same = ('A'..='Z').zip(&self.0).filter(|(_, option)| option.eq_ignore_ascii_case(text));
        let (letter, _) = same.next().filter(|_| !text.is_empty())?;
        same.next().is_none().then(|| [letter].into())
    }

    /// As in `Paris (B)`.
    fn named_before_letter(&self, text: &str) -> Option<Letters> {
        let found = re!(r"^(.+?) \((?i-u:option )?([A-Z])\)").captures(text)?;
        self.named(&found[1]).filter(|letters| found[2].starts_with(|letter| letters.contains(&letter)))
    }

    /// What follows the option's own text, if that comes next: it may well name other letters.
    fn after_own_text<'a>(&self, letter: char, rest: &'a str) -> Option<&'a str> {
        let own = self.text_of(letter)?;
        let rest = rest.trim_start_matches([' ', '.', ':', '*']);
        after_words(rest, own).or_else(|| after_words(rest.trim_start_matches(['-', '(', '"', '\'', ' ']), own))
    }

    /// The letters that a text starts with. After a label, any words may follow a letter that is no word itself.
    fn leading(&self, text: &str, is_labelled: bool) -> Option<Read> {
        let is_only_letters = re!(r"^\(?[A-Z]\)?(?:(?:,| and|, and) \(?[A-Z]\)?)*$").is_match(bare(text));
        let named = self.named(text);
        if named.is_some() && !is_only_letters {
            return named.map(Ok);
        }
        let Some((mut letters, mut rest)) = self.letter(text, is_labelled) else {
            return named.or_else(|| self.named_before_letter(text)).map(Ok);
        };
        // `A, B or C` is undecided too, so this goes on to the end of the list.
        while let Some((link, next)) = self.link(rest) {
            let Some((more, after)) = self.letter(next, false) else { break };
            if re!(r"^ (?:is|are|was|were|would|does) ").is_match(after) {
                break;
            }
            if !more.is_subset(&letters)
                && (["or", "Or", "OR", "vs"].iter().any(|word| link.contains(word)) || link.contains(['/', '-', '.']))
            {
                return Some(Err(UNDECIDED));
            }
            letters.extend(more);
            rest = after;
        }
        Some(Ok(letters))
    }

    /// What joins another letter to the last, and the text from that letter on.
    fn link<'a>(&self, rest: &'a str) -> Option<(&'a str, &'a str)> {
        let link = re!(r"(?x) ^ (?:
                [)*\x22]? (?<near> [.,]?\ \(? (?i-u: or | and | and/or | vs\.? ) \ (?: possibly\ | maybe\ )? | \ ?[,&/、和+]\ ? | - )
              | (?<spaced> \.?\  ) \(?[A-Z]\)? (?: \.?$ | \ \(?[A-Z]\)?(?-u:\b) )
              | \.? (?: \ [^\ ,.()]+ ){1,3}? (?<far> ,\  | \ or\  | \ and\  ) \(?[A-Z]\) )");
        let found = link.captures(rest)?;
        let link = found.iter().skip(1).flatten().next()?;
        let is_reason = re!(r" (?:because|since|as|not|than|unlike) ").is_match(&rest[..link.end()]);
        (!is_reason).then(|| (link.as_str(), &rest[link.end()..]))
    }

    /// One letter, or a run such as `AC`, and what follows it and its option's text.
    fn letter<'a>(&self, text: &'a str, is_labelled: bool) -> Option<(Letters, &'a str)> {
        let found = re!(r#"(?x) ^ [\ *_"'<]* (?: (?i-u: therefore | thus | clearly | likely | most\ likely ) \  )?
            (?<noun> (?i-u: (?: the\ )? (?: options? | choices? | letters? ) ) \ ? | 选项 )?
            [*_"']* [(\[{]? \ ? (?<letters> [A-Z]+ | [a-z] ) (?<close> \ ?[)\]}>] )?"#)
        .captures(text)?;
        let (written, rest) = (&found["letters"], &text[found.get_match().end()..]);
        let letters: Letters = written.to_ascii_uppercase().chars().collect();
        let first = *letters.first()?;
        let ends = rest.chars().all(is_noise);
        let exists = letters.iter().all(|letter| self.has(*letter));
        if written.len() > 1 {
            let is_run = exists && letters.len() == written.len() && (ends || rest.starts_with(". "));
            return is_run.then_some((letters, rest));
        }
        if let Some(rest) = self.after_own_text(first, rest).filter(|_| !rest.starts_with(char::is_alphanumeric)) {
            return Some((letters, rest));
        }
        let is_lower = written != written.to_ascii_uppercase();
        let stands_alone = re!(
            r#"(?x) ^ [*_"']* (?: $ | \ ?\} | </ | \ ?[.,:;!] (?: [\ *_"'] | $ ) | [,/&+-] \(?[A-Z] (?-u:\b) | [。、] | \ ?\( [^a-z)] | \ \( | \ ?-\ | -[a-z]{2,}\ | \ &\ | \ [A-Z] (?: \ |\.?$ )
              | \ ?[\p{Han}\p{Hiragana}\p{Hangul}] | ,[^\x00-\x7f]
              | \ (?i-u: because | since | as | which | given | due | based | and | or | but | here | vs | is\ (?: correct | right | the ) ) (?-u:\b) )"#
        );
        let is_letter = if found.name("close").is_some() {
            exists || (!is_lower && first != 'X')
        } else if is_lower {
            exists && (ends || re!(r"^(?:\. |, ?[a-z]\.?$)").is_match(rest))
        } else {
            let is_no_word = found.name("noun").is_some() || (is_labelled && !['A', 'I'].contains(&first));
            let precedes_words = rest.starts_with(' ') && !re!(r"^ (?:is |[=+*/<>])").is_match(rest);
            (exists || (ends && first != 'X')) && (stands_alone.is_match(rest) || (is_no_word && precedes_words))
        };
        is_letter.then_some((letters, rest))
    }

    /// "(B) is the correct answer", where no other option is called so.
    fn called_correct(&self, text: &str) -> Option<Read> {
        let claim = re!(
            r"(?xm) (?: ^ | [.,:]\  | (?i-u: so | thus | therefore | hence | only ) \  ) (?i-u: option\ | choice\  )? \(? ([A-Z]) \)?
            \ is\ (?: (?: correct | right ) (?: \. | $ ) | the\ (?: (?: correct | right | best ) \ (?: answer | option | choice | one ) | answer ) )
            | 选项 ([A-Z]) 是正确"
        );
        let letters = claim
            .captures_iter(text)
            .filter_map(|claim| claim.iter().skip(1).flatten().next()?.as_str().chars().next());
        only(letters.filter(|letter| self.has(*letter)).map(|letter| [letter].into()))
    }

    /// A last sentence that ends in an option and names no other: "Thus, option B", or "This corresponds to (B)".
    fn concluded(&self, text: &str) -> Option<Read> {
        let line = bare(text).lines().next_back()?;
        let sentence = line.rsplit(". ").next()?;
        let found = re!(r"(?x) (?-u:\b) (?i-u: so | thus | therefore | hence | it's | (?: it | this | that | which ) \ (?: is | must\ be )
            | correspond (?: s | ing ) \ to | match (?: es | ing ) | leaves ) ,? \ ( (?: (?i-u: option | choice ) \ \(? | \( ) [A-Z] (?-u:\b) .* )")
        .captures(sentence)?.get(1)?;
        let (letters, rest) = self.letter(found.as_str(), false)?;
        let before = &sentence[..found.start()];
        let is_open = re!(r"(?i-u:\b(?:if|whether|either|maybe|option|choice)\b)|\([A-Z]\)").is_match(before);
        (bare(rest).is_empty() && !is_open && !is_rejected(before, rest)).then_some(Ok(letters))
    }

    /// With no mark: the whole reply, a line or bold text that is just an option, where no other option is shown so.
    fn set_apart(&self, reply: &Stripped) -> Option<Read> {
        let text = reply.text.trim();
        let is_label =
            |line: &str| re!(r"^[ *_#-]*(?:(?i-u:option) )?\(?[A-Z](?:[.):](?: |$)| - |$)").is_match(line.trim_end());
        let is_just_letters = |text: &str| {
            re!(r"^(?:[ (\[]*(?:[A-Z]+|[a-z]|(?i-u:option [a-z])|and)(?:[ ,.)\]]+|$))+$").is_match(bare(text))
        };
        if is_just_letters(text) || re!(r"^[A-Z],? because ").is_match(text) || self.named(text).is_some() {
            return self.leading(text, false);
        }
        let is_option = |text: &&str| {
            let is_whole = |(_, rest): (Letters, &str)| bare(rest.trim_start_matches(')')).is_empty();
            is_label(text) && self.letter(text, false).is_some_and(is_whole)
        };
        let read = |text: &str| self.leading(text, false)?.ok();
        let labelled: Vec<&str> = text.lines().filter(|line| is_label(line)).collect();
        // `E. coli` and `C. S. Lewis` are no options.
        let opens = |line: &&str| {
            let has_own_text = line.starts_with(|c: char| c.is_ascii_uppercase())
                && line.chars().next().is_some_and(|letter| self.after_own_text(letter, &line[1..]).is_some());
            text.starts_with(*line)
                && (has_own_text || re!(r"^\(?[A-Z](?:\) |(?:[.:]| -) [A-Z][^.])").is_match(line))
                && !is_rejected("", line.split_once(' ').map_or("", |(_, words)| words))
        };
        let line = match labelled.as_slice() {
            [line] if is_option(line) || opens(line) => self.leading(line, false),
            // A letter alone on the first line, before remarks on the options.
            [line, others @ ..] if text.starts_with(line) && is_just_letters(line) => {
                self.leading(line, false).filter(|_| !others.iter().any(|other| is_just_letters(other)))
            }
            _ => None,
        };
        let bold = reply.bold.iter().filter(|range| !is_rejected(&reply.text[..range.start], &reply.text[range.end..]));
        let bold = bold.map(|range| reply.text[range.clone()].trim()).filter(|text| is_label(text));
        line.or_else(|| bold.clone().all(|text| is_option(&text)).then(|| only(bold.filter_map(read)))?)
    }
}

fn only(mut claims: impl Iterator<Item = Letters>) -> Option<Read> {
    let first = claims.next()?;
    claims.all(|other| other == first).then_some(Ok(first))
}

/// Of one letter, `A, C` or `AC`. Letters that run together must be in order, so that few words are mistaken for them.
pub fn positions_of_letters(text: &str) -> Option<Vec<usize>> {
    let letters = text.trim().as_bytes();
    if letters.iter().all(u8::is_ascii_uppercase) && letters.is_sorted_by(|first, second| first < second) {
        return Some(letters.iter().map(|letter| usize::from(letter - b'A')).collect());
    }
    text.split(',').map(position_of_letter).collect()
}

/// Of `B`, `b`, `(B)` or `B.`.
pub fn position_of_letter(text: &str) -> Option<usize> {
    match without_marks(text).as_bytes() {
        [letter] => (b'A'..=b'Z').position(|known| known.eq_ignore_ascii_case(letter)),
        _ => None,
    }
}

/// `(B)` and `B.` are `B`.
pub fn without_marks(label: &str) -> &str {
    label.trim().trim_start_matches('(').trim_end_matches([')', '.'])
}
