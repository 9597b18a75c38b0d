//! A run's table of trials, with its filter and its pages.

use evalq_backends::store::{RunRow, Seek, TrialLine};
use evalq_core::report::RunStatus;
use evalq_core::trial::{EndedBy, TrialNumber, TrialState};
use maud::{Markup, html};
use serde::Deserialize;

use super::filter::{Found, Selection};
use super::layout::{pager, table};
use super::run::GROUPS_SHOWN;
use super::{address, words};
use crate::Coordinator;
use crate::error::Result;

const TRIALS_PER_PAGE: usize = 50;
const SCORE_COLUMNS: usize = 6;

#[derive(Deserialize)]
pub struct Place {
    after: Option<TrialNumber>,
    before: Option<TrialNumber>,
}

pub async fn section(
    coordinator: &Coordinator,
    (row, run): (&RunRow, &RunStatus),
    selection: &Selection,
    place: &Place,
) -> Result<Markup> {
    let seek = place.before.map_or(Seek::After(place.after.unwrap_or(-1)), Seek::Before);
    let found = match selection.filter() {
        Ok(_) => {
            let found = selection.find(&coordinator.store, row, seek, TRIALS_PER_PAGE + 1).await?;
            one_page((row, run), selection, seek, found)
        }
        Err(error) => html! { p.notice.bad role="alert" { "This filter cannot be used: " (error) } },
    };
    Ok(html! { section #samples { h2 { "Samples" } (form(run, selection)) #trials data-live { (found) } } })
}

fn choice(label: &str, name: &str, chosen: &str, options: &[impl ToString]) -> Markup {
    html! {
        label { (label) select name=(name) {
            option value="" { "any" }
            @for option in options.iter().map(ToString::to_string) { option selected[option == chosen] { (option) } }
        } }
    }
}

fn form(run: &RunStatus, selection: &Selection) -> Markup {
    let groups = run.scores.values().map(|score| &score.groups).find(|groups| !groups.is_empty());
    html! {
        form.filter action="run#samples" role="search" {
            input type="hidden" name="run" value=(run.id);
            label {
                span { "Text in the transcript " kbd { "s" } }
                input type="search" name="q" value=(selection.q) size="22" aria-keyshortcuts="s";
            }
            label {
                span { "Sample id " kbd { "/" } } input name="sample" value=(selection.sample) size="12" aria-keyshortcuts="/";
            }
            (choice("State", "state", &selection.state, TrialState::ALL))
            (choice("Ended by", "ended_by", &selection.ended_by, EndedBy::ALL))
            @if !run.scores.is_empty() {
                label { "Score" select name="score" {
                    @for name in run.scores.keys() { option value=(name) selected[*name == selection.score] { (name) } }
                } }
                label {
                    "Value" input name="value" value=(selection.value) size="16" placeholder="0, 0.5..1, unscored";
                }
            }
            @if let Some(groups) = groups {
                label { "Group" input name="group" value=(selection.group) size="12" list="groups"; }
                datalist #groups { @for group in groups.keys().take(GROUPS_SHOWN) { option value=(group) {} } }
            }
            button { "Filter" }
            @if selection.is_filtered() { a.button href=(Selection::all(&run.id).table_address()) { "Clear" } }
        }
    }
}

/// `found` has one more than a page if there are more.
fn one_page((row, run): (&RunRow, &RunStatus), selection: &Selection, seek: Seek, found: Found) -> Markup {
    let Found { mut lines, stopped_at } = found;
    let more = lines.len() > TRIALS_PER_PAGE;
    lines.truncate(TRIALS_PER_PAGE);
    lines.sort_by_key(|(line, _)| line.row.trial);
    let beyond = |side, trial: TrialNumber| format!("{}&{side}={trial}#samples", address("run", selection));
    let unfinished = html! {
        @if let Some(trial) = stopped_at {
            @let side = if matches!(seek, Seek::After(_)) { "after" } else { "before" };
            p.notice.warn { "The search has not been through the whole run. " a href=(beyond(side, trial)) { "Search on" } }
        }
    };
    let (Some((first, _)), Some((last, _))) = (lines.first(), lines.last()) else {
        return html! { (unfinished) .card.empty { p { "No trial matches this filter." } } };
    };
    let (earlier, later) = match seek {
        Seek::After(trial) => (trial >= 0, more),
        Seek::Before(_) => (more, true),
    };

    let mut scores: Vec<_> = run.scores.keys().collect();
    scores.sort_by_key(|name| **name != selection.score);
    scores.truncate(SCORE_COLUMNS);
    let score_titles: Vec<_> = scores.iter().map(|name| format!("#{name}")).collect();
    let grouped = lines.iter().any(|(line, _)| line.row.group.is_some());
    let target = |line: &TrialLine| line.target.all().join(" | ");
    // The chosen score's, and else the first that there is.
    let answer = |line: &TrialLine| {
        let read = |name: &&String| line.outcome.as_ref()?.scores.get(*name)?.answer.clone();
        scores.iter().find_map(read)
    };
    let has_targets = lines.iter().any(|(line, _)| !target(line).is_empty());
    let has_answers = lines.iter().any(|(line, _)| answer(line).is_some());
    let titles = ["Sample"].into_iter().chain(grouped.then_some("Group")).chain(["State"]);
    let titles = titles.chain(score_titles.iter().map(String::as_str)).chain(has_targets.then_some("Target"));
    let titles = titles.chain(has_answers.then_some("Answer read")).chain(["Output", "#Tokens", "#Time"]);
    let rows = html! {
        @for (line, excerpt) in &lines {
            @let TrialLine { row: trial, outcome, .. } = line;
            tr {
                td.tight {
                    a.name href=(selection.trial_address(trial.trial)) { (words::excerpt(&trial.sample_id)) }
                    @if row.epochs > 1 { span.muted { " epoch " (trial.trial % row.epochs + 1) } }
                }
                @if grouped { td.tight { (words::excerpt(trial.group.as_deref().unwrap_or_default())) } }
                td.tight {
                    (words::state(trial.state))
                    @if let Some(ended_by) = trial.ended_by { span.muted { " by " (ended_by) } }
                }
                @for name in &scores {
                    td.num { @if let Some(value) = trial.values.get(*name) { (words::score(*value)) } }
                }
                @if has_targets { td.brief { (words::excerpt(&target(line))) } }
                @if has_answers { td.brief { (words::excerpt(&answer(line).unwrap_or_default())) } }
                @if let Some(outcome) = outcome {
                    td.clip.bad[outcome.error.is_some()] {
                        (words::excerpt(outcome.error.as_ref().unwrap_or(&outcome.output)))
                    }
                    td.num { (words::count(outcome.usage.tokens())) }
                    td.num { (words::duration(outcome.seconds)) }
                } @else {
                    td.clip colspan="3" {}
                }
            }
            @if let Some([before, text, after]) = excerpt {
                tr.match { td {} td.clip colspan="20" { (words::visible(before)) mark { (words::visible(text)) } (words::visible(after)) } }
            }
        }
    };
    html! {
        (unfinished)
        (table(titles, rows))
        (pager(("Previous", earlier.then(|| beyond("before", first.row.trial))), ("Next", later.then(|| beyond("after", last.row.trial)))))
    }
}
