//! Scorers that compare the output with the target, and need no model and no sandbox.

mod f1;
pub mod json;
#[cfg(test)]
mod tests;

use evalq_core::plan::{JsonScorer, ScorerSpec};
use evalq_core::reading::pattern::Pattern;
use evalq_core::reading::typography::fold;
use evalq_core::reading::{letters, numeric, words};
use evalq_core::sample::TaskState;
use evalq_core::trial::Score;
use evalq_evalfile::json_schema::Schema;

use super::values::short_answer;

pub struct TextScorer(Rule);

enum Rule {
    Exact,
    Includes { partial: bool },
    Numeric,
    Choice,
    F1,
    Regex { pattern: Pattern, ignore_target: bool },
    Json(JsonScorer, Option<Schema>),
}

/// `None` for a scorer of another kind.
pub fn build(spec: &ScorerSpec) -> Result<Option<TextScorer>, String> {
    let rule = match spec {
        ScorerSpec::Exact {} => Rule::Exact,
        ScorerSpec::Includes { partial } => Rule::Includes { partial: *partial },
        ScorerSpec::Numeric {} => {
            numeric::warm_up();
            Rule::Numeric
        }
        ScorerSpec::Choice {} => Rule::Choice,
        ScorerSpec::F1 {} => Rule::F1,
        ScorerSpec::Regex(scorer) => Rule::Regex { pattern: scorer.compile()?, ignore_target: scorer.ignore_target },
        ScorerSpec::Json(scorer) => {
            Rule::Json(scorer.clone(), scorer.schema.as_ref().map(Schema::compile).transpose()?)
        }
        ScorerSpec::Steps { .. }
        | ScorerSpec::Judge(_)
        | ScorerSpec::Command(_)
        | ScorerSpec::Python(_)
        | ScorerSpec::Custom { .. } => {
            return Ok(None);
        }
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
            Rule::Regex { pattern, ignore_target }
                if *ignore_target || (targets.is_empty() && !pattern.has_groups()) =>
            {
                match pattern.find(output) {
                    Some(found) => pass_or_fail(true, &found.join(" ")),
                    None if output.is_empty() => Score::unread(EMPTY),
                    None => pass_or_fail(false, output),
                }
            }
            Rule::Json(scorer, schema) => match scorer.expected(&state.target) {
                Ok(expected) => json::score(output, &expected, scorer.schema.as_ref().zip(schema.as_ref())),
                Err(why) => Score::unscored(why),
            },
            _ if targets.is_empty() => Score::unscored("the sample has no target"),
            Rule::Regex { pattern, .. } => regex(pattern, output, &targets),
            Rule::Numeric => number(state, &targets),
            Rule::Choice => choice(state, &targets),
            // The target is then a letter, which `ANSWER: B` is not, and which almost any reply includes.
            Rule::Exact | Rule::Includes { .. } if !state.choices.is_empty() => choice(state, &targets),
            _ if output.is_empty() => Score::unread(EMPTY),
            Rule::Exact => {
                let folded = fold(output);
                pass_or_fail(targets.iter().any(|target| fold(target).trim() == folded.trim()), output)
            }
            Rule::Includes { partial } => includes(output, &targets, *partial),
            Rule::F1 => Score::of(f1::best(output, &targets)).with_answer(short_answer(output)),
        }
    }
}

const EMPTY: &str = "the output is empty";

fn pass_or_fail(is_right: bool, answer: &str) -> Score {
    Score::passed(is_right).with_answer(short_answer(answer))
}

fn includes(output: &str, targets: &[&str], partial: bool) -> Score {
    let form = |text: &str| if partial { fold(text) } else { words::spaced(&fold(text)) };
    let text = form(output);
    let is_held = |target: String| !target.trim().is_empty() && text.contains(&target);
    let found = targets.iter().find(|target| is_held(form(target)));
    pass_or_fail(found.is_some(), found.unwrap_or(&output))
}

fn regex(pattern: &Pattern, output: &str, targets: &[&str]) -> Score {
    if !targets.iter().any(|target| pattern.can_give(target)) {
        return Score::unscored("the pattern cannot match all of the target");
    }
    let Some(groups) = pattern.find(output) else { return Score::unread("the pattern does not match") };
    match groups.iter().find(|group| targets.iter().any(|target| pattern.is_same(group, target))) {
        Some(group) => pass_or_fail(true, group),
        None => pass_or_fail(false, &groups.join(" ")),
    }
}

fn number(state: &TaskState, targets: &[&str]) -> Score {
    let Some(expected) = targets.iter().map(|target| numeric::target(target)).collect::<Option<Vec<_>>>() else {
        return Score::unscored("the target is not one number");
    };
    let messages = state.input.messages();
    let asks_in = |word: &str| messages.iter().any(|message| message.content().to_lowercase().contains(word));
    match numeric::answer(&state.output, messages.last().map_or("", |question| question.content())) {
        Ok(reading) => pass_or_fail(expected.iter().any(|target| reading.is(target, asks_in)), &reading.written),
        Err(why) => Score::unread(why),
    }
}

fn choice(state: &TaskState, targets: &[&str]) -> Score {
    let Some(expected) = targets.iter().map(|target| letters::target(target)).collect::<Option<Vec<_>>>() else {
        return Score::unscored("the target is not the letters of options");
    };
    match letters::answer(&state.output, &state.choices) {
        Ok(chosen) => {
            let written: Vec<String> = chosen.iter().map(char::to_string).collect();
            pass_or_fail(chosen == expected.into_iter().flatten().collect(), &written.join(","))
        }
        Err(why) => Score::unread(why),
    }
}
