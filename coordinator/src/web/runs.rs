//! The list of runs, newest first.

use axum::extract::State;
use evalq_core::report::RunStatus;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::{Page, pager, table};
use super::words::{self, count, number};
use super::{ErrorPage, PageQuery, charts};
use crate::Coordinator;
use crate::people::Caller;

const RUNS_PER_PAGE: usize = 25;
const SCORES_SHOWN: usize = 3;

#[derive(Deserialize)]
pub struct Place {
    after: Option<String>,
}

pub async fn page(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    place: PageQuery<Place>,
) -> Result<Page, ErrorPage> {
    let after = match place?.0.after {
        Some(name) => Some(coordinator.find_for(&caller, &name).await?),
        None => None,
    };
    let rows = coordinator.store.runs(after.as_ref(), RUNS_PER_PAGE + 1).await?;
    let older = (rows.len() > RUNS_PER_PAGE).then(|| format!("./?after={}", rows[RUNS_PER_PAGE - 1].id));
    let mut runs = Vec::new();
    for run in rows.into_iter().take(RUNS_PER_PAGE) {
        runs.push(coordinator.status(run).await?);
    }
    let body = html! {
        h1 { "Runs" }
        #runs data-live {
            @if runs.is_empty() {
                .card.empty {
                    h2 { @if after.is_some() { "No older runs" } @else { "No runs yet" } }
                    p { "Start one with " code { "evalq run eval.yaml" } ", and it appears here." }
                    p { code { "evalq init DIR" } " writes an eval to start from." }
                }
            } @else {
                (list(&runs))
            }
            (pager(("Newest", after.map(|_| "./".into())), ("Older", older)))
        }
    };
    Ok(Page::new("Runs", body).live(true))
}

pub fn list(runs: &[RunStatus]) -> Markup {
    table(
        ["Run", "Model", "State", "Trials", "Scores (mean ± stderr)", "Started"],
        html! { @for run in runs { (row(run)) } },
    )
}

fn row(run: &RunStatus) -> Markup {
    let trials = &run.trials;
    html! {
        tr {
            td.label {
                a.name href=(words::run_address(&run.id)) { (run.name) } small.mono { (run.id) }
                @if let Some(owner) = &run.owner { small { "by " (owner) } }
            }
            td { (words::subject(run)) }
            td {
                (words::state(run.state))
                @if let Some(reason) = &run.reason { small { (words::excerpt(reason)) } }
                @if !run.missed.is_empty() { small.bad { "missed a requirement" } }
            }
            td.tight {
                (charts::progress(trials))
                small {
                    (count(trials.finished())) " of " (count(trials.total))
                    @if trials.errored > 0 { ", " span.bad { (count(trials.errored)) " errored" } }
                }
            }
            td.tight {
                @for (name, score) in run.scores.iter().take(SCORES_SHOWN) {
                    div {
                        span.muted { (name) } " " b { (number(score.mean)) }
                        @if score.stderr.is_some() { " ± " (number(score.stderr)) }
                        @if score.unscored > 0 { " " span.badge.warn { (count(score.unscored)) " unscored" } }
                    }
                }
                @if run.scores.len() > SCORES_SHOWN { small { "and " (run.scores.len() - SCORES_SHOWN) " more" } }
                @if run.partial && !run.scores.is_empty() { small { "partial" } }
            }
            td.tight { (words::started(run)) small { (words::duration(run.seconds)) } }
        }
    }
}
