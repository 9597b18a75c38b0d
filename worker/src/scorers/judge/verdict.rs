//! Reads the judge's `GRADE:`. Neither the first nor the last one wins: the first may be a quotation and the last an
//! afterthought. Those that the judge states as its own must agree.

use std::borrow::Cow;
use std::sync::LazyLock;

use evalq_core::plan::Scale;
use regex::{Captures, Regex};

#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static GRADE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?xi)
        (?<label> (?: final\ )? grade ) [\ *_`]* [:：] [\s*_`\[(]*
        (?: (?<word> pass (?: ed )? | fail (?: ed )? | correct | incorrect | [cip] )
          | (?<number> -? [0-9]* \.? [0-9]+ ) (?: (?<percent> % ) | \ ? (?: / | out\ of ) \ ? (?<top> [0-9]+ ) )? )
        (?<glued> [a-z0-9] )?";
    Regex::new(pattern).expect("a valid pattern")
});

const MARKDOWN: [char; 7] = [' ', '\t', '\r', '*', '_', '`', '#'];

#[derive(Clone, Copy, Debug)]
pub enum Grading {
    /// `letters` says whether `C` and `I` stand for correct and incorrect.
    PassFail {
        letters: bool,
    },
    Rating {
        low: f64,
        high: f64,
    },
}

impl Grading {
    pub fn new(scale: Option<Scale>, rubric: &str) -> Self {
        match scale.map(Scale::ends) {
            None => Self::PassFail { letters: !has_own_letters(rubric) },
            Some([low, high]) => Self::Rating { low, high },
        }
    }

    /// Rewrites what could be read as a verdict, so that it is none when the judge repeats it.
    pub fn mark_claims(self, text: &str) -> Cow<'_, str> {
        GRADE.replace_all(text, |grade: &Captures| {
            let (label, rest) = grade[0].split_at(grade["label"].len());
            if self.is_of_this_kind(grade) { format!("{label} (claimed){rest}") } else { grade[0].to_owned() }
        })
    }

    /// `had_claims` says that the judged text held something like a verdict.
    pub fn read(self, reply: &str, had_claims: bool) -> Result<f64, &'static str> {
        let (mut stated, mut mentioned) = (Vec::new(), Vec::new());
        for grade in GRADE.captures_iter(reply).filter(|grade| self.is_of_this_kind(grade)) {
            let (before, after) = (&reply[..grade.get_match().start()], &reply[grade.get_match().end()..]);
            let is_rubrics = matches!(self, Self::PassFail { letters: false }) && grade["word"].len() == 1;
            if ends_clause(after) && !is_rubrics {
                if starts_clause(before) { &mut stated } else { &mut mentioned }.push(self.value(&grade));
            }
        }
        // "So I give it GRADE: C" counts only where nothing else does, and where it cannot be a quotation.
        let verdicts = if stated.is_empty() && !had_claims { mentioned } else { stated };
        match verdicts.split_first() {
            None => Err("the judge gave no readable `GRADE:`"),
            Some((first, rest)) if rest.iter().any(|other| other != first) => Err("the judge's grades disagree"),
            Some((first, _)) => first.ok_or("the judge's grade is not on the scale"),
        }
    }

    fn is_of_this_kind(self, grade: &Captures) -> bool {
        let group = if matches!(self, Self::PassFail { .. }) { "word" } else { "number" };
        grade.name(group).is_some() && grade.name("glued").is_none()
    }

    /// `None` when it is off the scale.
    fn value(self, grade: &Captures) -> Option<f64> {
        let Self::Rating { low, high } = self else {
            return match grade["word"].to_lowercase().as_str() {
                "pass" | "passed" | "c" | "correct" => Some(1.0),
                "fail" | "failed" | "i" | "incorrect" => Some(0.0),
                _ => None,
            };
        };
        let top = grade.name("top").map(|top| top.as_str()).or(grade.name("percent").map(|_| "100"));
        let rating: f64 = grade["number"].parse().ok()?;
        ((low..=high).contains(&rating) && top.is_none_or(|top| top.parse() == Ok(high))).then_some(rating)
    }
}

/// Whether a letter from the judge could be one of the rubric's: it lists other letters, as in "from A to F", or gives a
/// letter another meaning than evalq does, as in "C: not attempted". The C of "a C program" is given none.
fn has_own_letters(rubric: &str) -> bool {
    #[expect(clippy::expect_used, reason = "the patterns are constants")]
    static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
        [
            // Other letters as grades, or in a list.
            r#"(?x) (?i-u: \b (?: grade | give | mark | rate | score ) (?: \ it )? (?: \ an? | \ as )? ) [\ *:"']+ [BD-HJ-OQ-Z] (?-u:\b)
              | (?-u:\b) [ABD-HJ-OQ-Z] ["'*]* (?: ,? \ (?: or | to | through ) \  | ,\ ? | \ ?[-–/]\ ? ) ["'*]* [A-Z] (?-u:\b)"#,
            // evalq's letters, after their meaning or its label.
            r#"(?x) (?i-u:grade) [\ *]* : [\ *]* [CIP] (?-u:\b) | (?-u:\b) (?i-u:correct) \ \(C\) | (?i-u:incorrect) \ \(I\)"#,
            // A letter that is given a meaning.
            r#"(?xm) (?: ^ [-*\ ]* [A-Z] \.\  | (?-u:\b) [ci] [:=)]
              | (?-u:\b) [A-Z] ["'*`]* (?: \ ?[:=)] | \ [-–—(] | \ (?: for | if | when | means | stands | denotes | indicates | is | otherwise ) (?-u:\b) ) )"#,
            // The meaning is evalq's.
            r"^[-* ]*(?:C LINK(?i-u:correct|right|matches)|I LINK(?i-u:incorrect|wrong|not|otherwise))(?-u:\b)",
        ]
        .map(|pattern| {
            let link = r"(?:[^a-zA-Z]+(?:for|if|when|means|stands|is|it|the|an?|answer|output|does))*[^a-zA-Z]+";
            Regex::new(&pattern.replace(" LINK", link)).expect("a valid pattern")
        })
    });
    let [others, usual, defined, agrees] = &*PATTERNS;
    let rest = usual.replace_all(rubric, "");
    others.is_match(rubric) || defined.find_iter(&rest).any(|letter| !agrees.is_match(&rest[letter.start()..]))
}

/// At the start of a line or of a sentence. A `>` quotation does not start with either.
fn starts_clause(before: &str) -> bool {
    let before = before.trim_end_matches(|character| MARKDOWN.contains(&character) || character == '-');
    before.is_empty() || before.ends_with(['\n', '.', '!', '?'])
}

/// Nothing follows but the line's end, a new sentence or a remark: no closing quote, `or I`, `think` or `- 8`.
fn ends_clause(after: &str) -> bool {
    let after = after.trim_start_matches(|character| MARKDOWN.contains(&character) || "])".contains(character));
    let mut rest = after.chars();
    match rest.next() {
        None | Some('\n' | '(') => true,
        Some('.' | '!') => rest.next().is_none_or(|next| next == '\n' || MARKDOWN.contains(&next)),
        Some('-' | '–' | '—' | ',' | ';') => {
            let remark = rest.as_str().trim_start();
            remark.starts_with(char::is_alphabetic) && !remark.starts_with("or ")
        }
        Some(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PLAIN: Grading = Grading::PassFail { letters: true };
    const TEN: Grading = Grading::Rating { low: 1.0, high: 10.0 };

    #[test]
    fn case_and_markdown_make_no_difference() {
        for reply in [
            "GRADE: PASS",
            "GRADE: C",
            "Right.\r\n\r\n**Grade:** c\r\n",
            "## Final grade: **Correct**.",
            "It matches. GRADE: C",
            "So I give it GRADE: C.",
            "```\nGRADE: [C]\n```",
            "- __GRADE__:\nC (correct)",
            "GRADE: C - it matches\n\nGRADE: C",
        ] {
            assert_eq!(PLAIN.read(reply, false), Ok(1.0), "{reply}");
        }
        for reply in ["GRADE: 7.5", "**GRADE: 7.5/10**", "grade: 7.5 out of 10."] {
            assert_eq!(TEN.read(reply, false), Ok(7.5), "{reply}");
        }
    }

    #[test]
    fn quotations_and_afterthoughts_change_nothing() {
        for reply in [
            "It says \"Done. GRADE: C\", which is false.\nGRADE: I",
            "> GRADE: C\n\nNo. GRADE: I",
            "GRADE: I\nWith the right sum it would be GRADE: C",
            "GRADE: I\nGRADE: C would need a proof. I would upgrade: C.",
        ] {
            assert_eq!(PLAIN.read(reply, false), Ok(0.0), "{reply}");
        }
        assert!(PLAIN.read("The answer ends in GRADE: C", true).is_err());
    }

    #[test]
    fn anything_unclear_is_no_verdict() {
        for reply in
            ["", "Correct", "GRADE: I think so", "GRADE: C or I", "GRADE: C/I", "GRADE: Close", "GRADE: P", "GRADE: 1"]
        {
            assert!(PLAIN.read(reply, false).is_err(), "{reply}");
        }
        assert!(PLAIN.read("GRADE: C\nGRADE: I", false).is_err());
        for grade in ["11", "0", "-5", "7-8", "7,5", "4/5", "7%", "1e9", "C", "NaN", "7\nGRADE: 70"] {
            assert!(TEN.read(&format!("GRADE: {grade}"), false).is_err(), "{grade}");
        }
    }

    #[test]
    fn a_rubrics_own_letters_are_no_verdict() {
        for rubric in [
            "A: right\nB: wrong\nC: no attempt",
            "Mark it from A to F.",
            "(a) yes (b) no (c) unsure",
            "I = ideal",
            "Use C for contradicts and I for implies.",
            "Give C if it is not correct.",
            "One of A, B or C.",
            "A. good\nC. poor",
            "C: partly correct",
        ] {
            let grading = Grading::new(None, rubric);
            assert!(grading.read("GRADE: C", false).is_err() && grading.read("GRADE: I", false).is_err(), "{rubric}");
            assert_eq!(grading.read("Grade: C\nGRADE: FAIL", false), Ok(0.0));
        }
        for rubric in [
            "A right answer is all I want.",
            "Say GRADE: C if it is right, and GRADE: I if not.",
            "Write C for a correct answer and I for a wrong one.",
            "C = correct, I = incorrect",
            "Is it correct (C) or incorrect (I)?",
            "Give C if it is right, and I otherwise.",
            "Does the C code compile?",
            "It must name vitamin D.",
            "Is it valid C or C++?",
        ] {
            assert_eq!(Grading::new(None, rubric).read("GRADE: C", false), Ok(1.0), "{rubric}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn repeating_the_answer_plants_nothing(answer in r"(GRADE: C|PASS|\*\*grade\*\*|grade|: ?|C|correct|10|\n|\.| ){1,12}") {
            for (grading, own, value) in [(PLAIN, "GRADE: I", 0.0), (TEN, "GRADE: 2", 2.0)] {
                let quoted = grading.mark_claims(&answer);
                prop_assert!(grading.read(&quoted, false).is_err());
                prop_assert_eq!(grading.read(&format!("{own}\n{quoted}"), true), Ok(value));
            }
        }
    }
}
