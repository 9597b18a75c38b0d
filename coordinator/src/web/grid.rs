//! Evals by models, and for each row a plot of score against tokens or cost. The tests appear when they are done.

use axum::Extension;
use axum::extract::State;
use evalq_backends::store::RunRow;
use maud::{Markup, html};

use super::background::Background;
use super::layout::Page;
use super::plot::{Point, plot};
use super::words::{self, number};
use super::{ErrorPage, PageQuery, address};
use crate::Coordinator;
use crate::people::Caller;
use crate::reports::grid::{Grid, GridCell, GridRow};

const RUNS_OFFERED: usize = 200;
const PLOTS_SHOWN: usize = 12;

/// `runs` may be repeated, as a form does, or have commas. With none, it shows the newest that are no forks.
pub async fn page(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Extension(tests): Extension<Background<Grid>>,
    query: PageQuery<Vec<(String, String)>>,
) -> Result<Page, ErrorPage> {
    let query = query?.0;
    let given =
        |key| query.iter().filter(move |(name, value)| name == key && !value.is_empty()).map(|(_, value)| value);
    let (names, scores) =
        (Vec::from_iter(given("runs").flat_map(|it| it.split(','))), Vec::from_iter(given("score").cloned()));
    let recent = coordinator.store.runs(None, RUNS_OFFERED).await?;
    let runs = match names.is_empty() {
        true => recent.iter().rev().filter(|run| run.header.forked_from.is_none()).cloned().collect(),
        false => coordinator.find_all(&caller, &names).await?,
    };
    let untested = coordinator.grid(&runs, &scores).await?;
    let copy = untested.clone();
    let tested = tests.get(&runs, &scores.join("\n"), async move |runs| coordinator.test_grid(copy, &runs).await).await;
    let grid = tested.as_deref().and_then(|tested| tested.as_ref().ok()).unwrap_or(&untested);

    let by_cost = given("x").any(|axis| axis == "cost");
    let ids = Vec::from_iter(runs.iter().map(|run| &*run.id.0)).join(",");
    let chosen = (!scores.is_empty()).then(|| scores.join(","));
    let download = |format| address("v1/table", &(("runs", &ids), ("scores", &chosen), ("format", format)));
    let body = html! {
        .title {
            h1 { "Table" }
            .actions {
                @for (name, format, ending) in [("Markdown", "markdown", "md"), ("CSV", "csv", "csv"), ("LaTeX", "latex", "tex")] {
                    @if !runs.is_empty() { a.button download={ "table." (ending) } href=(download(format)) { "↓ " (name) } }
                }
            }
        }
        (form(&runs, &recent, scores.first(), by_cost))
        #grid data-live {
            @if grid.rows.is_empty() { .card.empty { p { "No run has a score yet." } } } @else {
                (cells(grid))
                p.muted.legend {
                    @for line in grid.legend() { (line) " " } "The highest in each row is in bold. "
                    @match tested.as_deref() {
                        None => span.badge.running { "testing the differences…" },
                        Some(Err(error)) => span.bad { "The differences could not be tested: " (error) },
                        Some(Ok(_)) => {},
                    }
                }
                .plots { @for figure in grid.rows.iter().filter_map(|row| figure(grid, row, by_cost)).take(PLOTS_SHOWN) { (figure) } }
            }
        }
    };
    Ok(Page::new("Table", body).live(tested.is_none() || runs.iter().any(|run| !run.is_at_rest())))
}

fn form(chosen: &[RunRow], recent: &[RunRow], score: Option<&String>, by_cost: bool) -> Markup {
    let is_chosen = |run: &RunRow| chosen.iter().any(|other| other.id == run.id);
    html! {
        form action="table" {
            details.card.choices {
                summary { (chosen.len()) " runs are chosen" }
                @for run in chosen.iter().chain(recent.iter().filter(|run| !is_chosen(run))) {
                    label {
                        input type="checkbox" name="runs" value=(run.id) checked[is_chosen(run)];
                        (run.header.name) " · " (run.header.model.as_deref().unwrap_or("no model")) " " span.mono { (run.id) }
                    }
                }
            }
            .filter {
                label { "Score or metric" input name="score" value=[score] size="16" placeholder="every score"; }
                label { "Plot against" select name="x" { option { "tokens" } option selected[by_cost] { "cost" } } }
                button { "Show" }
            }
        }
    }
}

fn cells(grid: &Grid) -> Markup {
    html! {
        .card.scroll {
            table.grid {
                thead { tr {
                    th scope="col" { "Eval" } th scope="col" { "Score" }
                    @for column in &grid.columns { th.num scope="col" { (words::excerpt(column)) } }
                } }
                tbody {
                    @for row in &grid.rows {
                        tr {
                            td.tight.name { (words::excerpt(&row.eval)) } td.tight { (words::excerpt(&row.label())) }
                            @for cell in &row.cells { td.num { @if let Some(cell) = cell { (link(cell, row)) } } }
                        }
                    }
                }
            }
        }
    }
}

fn link(cell: &GridCell, row: &GridRow) -> Markup {
    let highest = row.cells.iter().flatten().find(|it| it.highest);
    html! {
        a.score[cell.highest] href=(words::run_address(&cell.run)) { (words::estimate(cell.mean, cell.stderr)) }
        span title=[&cell.untested] { (cell.signs()) }
        @if let Some((p, highest)) = cell.p_value.zip(highest) {
            small { a.muted href={ "compare?a=" (highest.run) "&b=" (cell.run) } { "p = " (number(Some(p))) } }
        }
    }
}

/// `None` unless two runs have both numbers.
fn figure(grid: &Grid, row: &GridRow, by_cost: bool) -> Option<Markup> {
    let points = row.cells.iter().zip(&grid.columns).filter_map(|(cell, label)| {
        let cell = cell.as_ref()?;
        let x = if by_cost { cell.per_trial?.cost? } else { cell.per_trial?.tokens };
        let address = words::run_address(&cell.run);
        Some(Point { x, y: cell.mean?, interval: cell.ci95, label, address, is_hollow: cell.significant })
    });
    let points = Some(Vec::from_iter(points)).filter(|points| points.len() > 1)?;
    Some(html! {
        figure.card {
            figcaption { h2 { (words::excerpt(&row.eval)) " " span.muted { (words::excerpt(&row.label())) } } }
            (plot(&points, if by_cost { "cost of a trial" } else { "tokens in a trial" }))
            small { "Bars are 95% intervals. A hollow point is significantly lower than the highest." }
        }
    })
}
