//! Two runs side by side: the paired test of each score, and the samples that changed.

use axum::Extension;
use axum::extract::State;
use evalq_backends::store::RunRow;
use maud::{Markup, html};
use serde::Deserialize;

use super::background::Background;
use super::charts::Axis;
use super::filter::Selection;
use super::layout::{Page, fact, table};
use super::words::{self, count, interval, number};
use super::{ErrorPage, PageQuery, address};
use crate::Coordinator;
use crate::people::Caller;
use crate::reports::{Comparison, PairedScore, SIGNIFICANT};

pub const RUNS_OFFERED: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pair {
    a: String,
    b: String,
}

pub async fn page(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Extension(comparisons): Extension<Background<Comparison>>,
    pair: PageQuery<Pair>,
) -> Result<Page, ErrorPage> {
    let pair = pair?.0;
    let find =
        async |name: &str| if name.is_empty() { Ok(None) } else { coordinator.find_for(&caller, name).await.map(Some) };
    let (a, b) = (find(&pair.a).await?, find(&pair.b).await?);
    let recent = coordinator.store.runs(None, RUNS_OFFERED).await?;
    let (mut waiting, own) = (false, coordinator.clone());
    let compare = async move |pair: Vec<RunRow>| own.compare(&pair[0], &pair[1]).await;
    let result = match (&a, &b) {
        (Some(a), Some(b)) => match comparisons.get(&[a.clone(), b.clone()], "", compare).await.as_deref() {
            Some(Ok(comparison)) => html! {
                (runs([a, b]))
                @for note in &comparison.notes { p.notice { b { "Note: " } (note) } }
                @for (name, score) in &comparison.scores { (score_card([a, b], name, score)) }
            },
            Some(Err(error)) => html! { p.notice.bad { b { "These runs cannot be compared: " } (error) } },
            None => {
                waiting = true;
                html! {
                    (runs([a, b])) .card.empty { p { "Pairing the samples. The result appears here in a moment." } }
                }
            }
        },
        _ => {
            html! { .card.empty { p { "Choose two runs of the same samples, to test whether their scores differ." } } }
        }
    };
    let body = html! {
        h1 { "Compare" }
        form.filter action="compare" {
            (choice("A, the baseline", "a", a.as_ref(), &recent))
            (choice("B", "b", b.as_ref(), &recent))
            button { "Compare" }
        }
        #comparison data-live { (result) }
    };
    Ok(Page::new("Compare", body).live(waiting || a.iter().chain(&b).any(|run| !run.is_at_rest())))
}

pub fn choice(label: &str, name: &str, chosen: Option<&RunRow>, recent: &[RunRow]) -> Markup {
    let is_chosen = |run: &RunRow| chosen.is_some_and(|chosen| chosen.id == run.id);
    html! {
        label { (label) select name=(name) required {
            option value="" { "Choose a run" }
            @for run in chosen.into_iter().chain(recent.iter().filter(|run| !is_chosen(run))) {
                option value=(run.id) selected[is_chosen(run)] {
                    (run.header.name) " · " (run.header.model.as_deref().unwrap_or("no model")) " · " (run.id)
                }
            }
        } }
    }
}

fn runs(pair: [&RunRow; 2]) -> Markup {
    html! {
        .halves {
            @for (letter, run) in ["A", "B"].into_iter().zip(pair) {
                p.card {
                    b { (letter) ": " } a href=(words::run_address(&run.id)) { (run.header.name) }
                    " · " (words::model(run.header.model.as_deref()))
                    @if !run.trials.are_all_finished() { " " span.badge.warn { "partial" } }
                }
            }
        }
    }
}

fn score_card(pair: [&RunRow; 2], name: &str, score: &PairedScore) -> Markup {
    let axis = Axis::around_zero(score.ci95.into_iter().flatten().chain(score.difference));
    let test = score.test.map_or("none", <&str>::from);
    let reading = match (score.p_value, score.difference) {
        (Some(p), Some(difference)) if p < SIGNIFICANT && difference > 0.0 => "B scores higher (p < 0.05)",
        (Some(p), Some(_)) if p < SIGNIFICANT => "B scores lower (p < 0.05)",
        (Some(_), _) => "no clear difference",
        (None, _) => "no sample is scored in both",
    };
    html! {
        section.card {
            h2 { (name) " " span.badge { (reading) } }
            .halves {
                div {
                    p.figure {
                        b { @if score.difference > Some(0.0) { "+" } (number(score.difference)) } span.muted {
                            " B minus A"
                        }
                    }
                    (axis.error_bar(score.difference, score.ci95))
                    .ends { span { "A is higher" } span { "0" } span { "B is higher" } }
                }
                dl.facts {
                    (fact("Mean of A", number(score.mean_a)))
                    (fact("Mean of B", number(score.mean_b)))
                    (fact("95% interval", interval(score.ci95)))
                    (fact("p", number(score.p_value)))
                    (fact("Test", test))
                    @if let Some(average) = score.macro_average {
                        (fact("Macro-average, B minus A", html! { (number(Some(average.difference))) ", p = " (number(Some(average.p_value))) }))
                    }
                    (fact("Pairs", count(score.pairs)))
                    @if score.unpaired > 0 { (fact("Left out: scored in one run", count(score.unpaired))) }
                }
            }
            .halves { (flips(pair, score, true)) (flips(pair, score, false)) }
        }
    }
}

fn flips([a, b]: [&RunRow; 2], score: &PairedScore, higher: bool) -> Markup {
    let (title, total) = if higher { ("Higher in B", score.improved) } else { ("Lower in B", score.worsened) };
    let listed: Vec<_> = score.flipped.iter().filter(|flip| (flip.b > flip.a) == higher).collect();
    let rows = html! {
        @for flip in &listed {
            tr {
                td { (words::excerpt(&flip.sample_id)) }
                @for (letter, run, value) in [("A", a, flip.a), ("B", b, flip.b)] {
                    @let sample = Selection { sample: flip.sample_id.clone(), ..Selection::all(&run.id) };
                    td.num { a href=(address("trial", &sample)) { (words::value(value)) " in " (letter) } }
                }
                td { a href=(address("pair", &(("a", &a.id), ("b", &b.id), ("sample", &flip.sample_id)))) { "Side by side" } }
            }
        }
    };
    html! {
        .flips {
            h3 {
                (title) ": " (count(total)) @if total > listed.len() as u64 {
                    " (the first " (listed.len()) " are listed)"
                }
            }
            @if total > 0 { (table(["Sample", "#Transcript in A", "#Transcript in B", ""], rows)) }
        }
    }
}
