//! Scorers that compare the output with the target, and need no model and no sandbox.

mod choice;
mod f1;
mod json;
#[cfg(test)]
mod tests;

use evalq_shared::json_schema::Schema;
use evalq_shared::reading::number::last_number;
use evalq_shared::sample::TaskState;
use evalq_shared::spec::{JsonScorer, ScorerSpec};
use evalq_shared::trial::Score;
use regex::{Regex, RegexBuilder};

pub struct TextScorer(Rule);

enum Rule {
    Exact,
    Includes,
    Numeric,
    Choice,
    F1,
    Matches(Regex),
    Finds { pattern: Regex, ignore_case: bool },
    Json(JsonScorer, Option<Schema>),
}

/// `None` for a scorer of another kind.
pub fn build(spec: &ScorerSpec) -> Result<Option<TextScorer>, String> {
    let rule = match spec {
        ScorerSpec::Exact {} => Rule::Exact,
        ScorerSpec::Includes {} => Rule::Includes,
        ScorerSpec::Numeric {} => Rule::Numeric,
        ScorerSpec::Choice {} => Rule::Choice,
        ScorerSpec::F1 {} => Rule::F1,
        ScorerSpec::Regex(scorer) => {
            let ignore_case = scorer.ignore_case.unwrap_or(true);
            let pattern = RegexBuilder::new(&scorer.pattern).case_insensitive(ignore_case).build();
            match pattern.map_err(|error| error.to_string())? {
                pattern if scorer.ignore_target => Rule::Matches(pattern),
                pattern => Rule::Finds { pattern, ignore_case },
            }
        }
        ScorerSpec::Json(scorer) => {
            Rule::Json(scorer.clone(), scorer.schema.as_ref().map(Schema::compile).transpose()?)
        }
        ScorerSpec::Judge(_) | ScorerSpec::Command(_) | ScorerSpec::Custom { .. } => return Ok(None),
    };
    Ok(Some(TextScorer(rule)))
}

impl TextScorer {
    pub fn score(&self, state: &TaskState) -> Score {
        let output = state.output.trim();
        // Every text includes an empty target.
        let targets: Vec<&str> =
            state.target.all().iter().map(|text| text.trim()).filter(|text| !text.is_empty()).collect();
        match &self.0 {
            Rule::Matches(pattern) => Score::passed(pattern.is_match(output)),
            Rule::Finds { pattern, .. } if !can_find(pattern, &targets) => Score::passed(pattern.is_match(output)),
            Rule::Json(scorer, schema) => match scorer.expected(&state.target) {
                Ok(expected) => json::score(output, &expected, schema.as_ref()),
                Err(why) => Score::unscored(why),
            },
            _ if targets.is_empty() => Score::unscored("the sample has no target"),
            // The target is then a letter, which `ANSWER: B` is not, and which almost any reply includes.
            Rule::Exact | Rule::Includes if !state.choices.is_empty() => {
                choice::score(output, &targets, &state.choices)
            }
            Rule::Exact => Score::passed(is_one_of(output, &targets)),
            Rule::Includes => {
                let output = fold_case(output);
                Score::passed(targets.iter().any(|target| output.contains(&fold_case(target))))
            }
            Rule::Numeric => numeric(output, &targets),
            Rule::Choice => choice::score(output, &targets, &state.choices),
            Rule::F1 => Score::of(f1::best(output, &targets)),
            Rule::Finds { pattern, ignore_case } => match pattern.captures(output) {
                Some(hit) => Score::passed(hit.iter().skip(usize::from(hit.len() > 1)).flatten().any(|group| {
                    let group = group.as_str().trim();
                    if *ignore_case { is_one_of(group, &targets) } else { targets.contains(&group) }
                })),
                None => wrong("the pattern does not match"),
            },
        }
    }
}

/// Whether the pattern picks an answer out, as `\d+` does where the target is 42, and does not merely check a form.
fn can_find(pattern: &Regex, targets: &[&str]) -> bool {
    let fits = |text: &str| !text.is_empty() && pattern.find(text).is_some_and(|hit| hit.len() == text.len());
    // Were `\d+` only a form for the targets -5 and 3.5, any number would be right in those rows.
    let fits_digits = |target: &str| {
        !target.contains(char::is_alphabetic) && target.split(|character: char| !character.is_ascii_digit()).any(fits)
    };
    pattern.captures_len() > 1 || targets.iter().any(|target| fits(target) || fits_digits(target))
}

fn numeric(output: &str, targets: &[&str]) -> Score {
    let expected: Vec<_> = targets.iter().filter_map(|target| last_number(target)).collect();
    match last_number(output) {
        _ if expected.is_empty() => Score::unscored("the target is not a number"),
        Some(number) => Score::passed(expected.contains(&number)),
        None => wrong("the output holds no number"),
    }
}

fn is_one_of(text: &str, targets: &[&str]) -> bool {
    let text = fold_case(text);
    targets.iter().any(|target| fold_case(target) == text)
}

/// Upper case has one form where lower case has two, as with σ and ς, or ss and ß. A no-break space looks like a space.
fn fold_case(text: &str) -> String {
    text.to_uppercase().replace(['\u{a0}', '\u{202f}'], " ")
}

fn wrong(why: impl Into<String>) -> Score {
    Score::passed(false).because(why)
}
