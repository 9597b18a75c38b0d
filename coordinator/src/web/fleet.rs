//! The workers and what they are working on. Coordinators keep no history, so the charts' lines grow in the browser.

use axum::extract::State;
use evalq_core::report::{RunStatus, WorkerStatus};
use maud::{Markup, html};

use super::layout::{Page, table};
use super::words::{self, count};
use super::{ErrorPage, charts, runs};
use crate::Coordinator;

const RUNS_SHOWN: usize = 25;

pub async fn page(State(coordinator): State<Coordinator>) -> Result<Page, ErrorPage> {
    let store = &coordinator.store;
    let (workers, (finished, now)) = (store.workers().await?, store.finished_trials().await?);
    let (mut running, mut pending, mut shown) = (0, 0, Vec::<RunStatus>::new());
    let active = store.active_runs().await?;
    let mut rows = store.runs_by_id(&Vec::from_iter(active.iter().map(|run| &run.id))).await?;
    rows.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
    for run in rows {
        if !coordinator.is_abandoned(&run) {
            (running, pending) = (running + run.trials.running, pending + run.trials.pending);
        }
        if shown.len() < RUNS_SHOWN {
            shown.push(coordinator.status(run).await?);
        }
    }
    let body = html! {
        h1 { "Fleet" }
        .charts {
            (chart("finished", "Trials a second", None))
            (chart("running", "Trials running", Some(running)))
            (chart("pending", "Trials waiting", Some(pending)))
            (chart("workers", "Workers", Some(workers.len() as u64)))
        }
        #fleet data-live {
            #reading hidden data-time=(now) data-finished=(finished) data-running=(running) data-pending=(pending)
                data-workers=(workers.len()) {}
            h2 { "Workers" }
            @if !workers.is_empty() {
                (table(["Worker", "Load", "#Sandboxes", "Has", "Runs", "Version"], html! {
                    @for worker in &workers { (row(worker)) }
                }))
            } @else if coordinator.owners.is_some() {
                .card.empty { p { "No worker is listed. Each local " code { "evalq run" } " does its own work." } }
            } @else {
                .card.empty { p { "No worker is alive. Start one with " code { "evalq worker" } "." } }
            }
            h2 { "Runs in progress" }
            @if shown.is_empty() { .card.empty { p { "Nothing is running." } } } @else { (runs::list(&shown)) }
            @for (run, waiting) in shown.iter().filter_map(|run| Some((&run.id, run.waiting.as_ref()?))) {
                p { a.mono href=(words::run_address(run)) { (run) } ": " (waiting) }
            }
        }
    };
    Ok(Page::new("Fleet", body).live(true))
}

/// The script draws the line from the `data-` attribute of this name. With no value, it draws that attribute's rate.
fn chart(name: &str, title: &str, value: Option<u64>) -> Markup {
    html! {
        figure.card data-chart=(name) data-rate[value.is_none()] {
            figcaption { h3 { (title) } p.figure { b { (value.map_or("–".into(), count)) } } }
            svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true" { polygon {} polyline {} }
            small { "since this page was opened" }
        }
    }
}

fn row(worker: &WorkerStatus) -> Markup {
    let (held, room) = (worker.trials() as u64, worker.concurrency as u64);
    html! {
        tr {
            td { b { (worker.host) } small.mono { (worker.id) } @for trouble in worker.troubles() { small { (trouble) } } }
            td.tight { (charts::bar(held, room)) small { (count(held)) " of " (count(room)) " trials" } }
            td.num { (worker.sandboxes) }
            td { @for capability in &worker.capabilities { span.badge { (capability) } " " } }
            td { @for run in worker.holding.keys() { a.item.mono href=(words::run_address(run)) { (run) } " " } }
            td { (worker.version) }
        }
    }
}
