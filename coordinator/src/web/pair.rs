//! Two trials of one sample, side by side: from two runs, or two epochs of one.

use axum::extract::State;
use evalq_backends::store::RunRow;
use evalq_core::trial::TrialNumber;
use maud::{Markup, html};
use serde::Deserialize;

use super::compare::{RUNS_OFFERED, choice};
use super::filter::Selection;
use super::layout::Page;
use super::trial::{TrialView, outcome, raw_switch};
use super::{ErrorPage, PageQuery, address, words};
use crate::Coordinator;
use crate::error::{Error, Result};
use crate::people::Caller;

#[derive(Deserialize)]
pub struct Query {
    a: String,
    /// A's trial, by its number or else by its sample.
    n: Option<u32>,
    #[serde(default)]
    sample: String,
    /// The default is the trial that A was forked from, or else A's next epoch.
    b: Option<String>,
    /// Of B's trial.
    epoch: Option<u32>,
    #[serde(default)]
    part: usize,
}

pub async fn page(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    query: PageQuery<Query>,
) -> Result<Page, ErrorPage> {
    let query = query?.0;
    let a = coordinator.find_for(&caller, &query.a).await?;
    let number = match query.n {
        Some(number) => number.into(),
        None => coordinator.trial_of(&a, &query.sample, 1).await?,
    };
    let left = TrialView::read(&coordinator, &a, number, "a-").await?;
    let (name, epoch) = match (query.b, &a.header.forked_from) {
        (Some(name), _) => (Some(name), query.epoch.unwrap_or(1)),
        (None, Some(source)) => (Some(source.run.0.clone()), source.epoch),
        (None, None) => ((a.epochs > 1).then(|| a.id.0.clone()), left.trial.epoch % a.epochs as u32 + 1),
    };
    let other = async |name: &str| {
        let run = coordinator.find_for(&caller, name).await?;
        let number = coordinator.trial_of(&run, &left.trial.sample_id, epoch).await?;
        Ok::<_, Error>((TrialView::read(&coordinator, &run, number, "b-").await?, run, number))
    };
    let right = match &name {
        Some(name) => Some(other(name).await),
        None => None,
    };
    let chosen = right.as_ref().and_then(|right| right.as_ref().ok());
    let here = address("pair", &(("a", &a.id), ("n", number), ("b", &name), ("epoch", epoch)));
    let column = |shown: &TrialView, run: &RunRow, number: TrialNumber| -> Markup {
        html! {
            div {
                h2 { a href=(Selection::all(&run.id).trial_address(number)) { (words::model(run.header.model.as_deref())) } }
                p.muted.whose { (run.header.name) " · " span.mono { (run.id) } " · epoch " (shown.trial.epoch) }
                .verdicts { (outcome(&shown.trial)) }
                div { (shown.transcript(query.part, &here)) }
            }
        }
    };
    let recent = coordinator.store.runs(None, RUNS_OFFERED).await?;
    let body = html! {
        .title { h1 { "Sample " (words::excerpt(&left.trial.sample_id)) } .actions { (raw_switch()) } }
        form.filter action="pair" {
            input type="hidden" name="a" value=(a.id);
            input type="hidden" name="n" value=(number);
            (choice("Beside it, the same sample in", "b", chosen.map(|(_, run, _)| run), &recent))
            label { "Epoch" input type="number" name="epoch" min="1" value=(epoch) required; }
            button { "Show" }
        }
        #pair.sides data-live {
            (column(&left, &a, number))
            @match &right {
                Some(Ok((shown, run, number))) => (column(shown, run, *number)),
                Some(Err(error)) => div { p.notice.bad { (error) } },
                None => div { .card.empty { p { "Choose another run that has this sample." } } },
            }
        }
    };
    let is_live = left.is_unfinished() || chosen.is_some_and(|(shown, ..)| shown.is_unfinished());
    Ok(Page::new("Side by side", body).live(is_live))
}
