//! One run: its progress, notes and scores.

use axum::Extension;
use axum::extract::State;
use evalq_core::report::{Bin, RunStatus, ScoreSummary, ToolRecord};
use evalq_core::trial::{Cause, RunState};
use maud::{Markup, html};

use super::charts::{self, Axis};
use super::filter::Selection;
use super::layout::{Page, fact, table};
use super::steering::{self, FormKey};
use super::words::{self, count, interval, number};
use super::{ErrorPage, PageQuery, forks, samples};
use crate::Coordinator;
use crate::people::Caller;

pub const GROUPS_SHOWN: usize = 100;
/// More groups than this start folded.
const GROUPS_OPEN: usize = 12;
const SCORES_SHOWN: usize = 50;
const METRICS_SHOWN: usize = 200;

pub async fn page(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Extension(key): Extension<FormKey>,
    selection: PageQuery<Selection>,
    place: PageQuery<samples::Place>,
) -> Result<Page, ErrorPage> {
    let selection = selection?.0;
    let row = coordinator.find_for(&caller, &selection.run).await?;
    let selection = Selection { run: row.id.0.clone(), ..selection };
    let run = coordinator.status(row.clone()).await?;
    let table = samples::section(&coordinator, (&row, &run), &selection, &place?.0).await?;
    let body = html! {
        .title {
            div { h1 { (run.name) } p.muted { (words::subject(&run)) } }
            .actions {
                (steering::buttons(&row, &caller, &key))
                a.button href={ "compare?b=" (run.id) } { "Compare" }
                @for (name, format) in [("CSV", "csv"), ("Parquet", "parquet"), ("Inspect log", "inspect")] {
                    a.button download href={ "v1/runs/" (run.id) "/export?format=" (format) } { "↓ " (name) }
                }
                a.button download={ (run.id) ".jsonl" } href={ "v1/runs/" (run.id) "/results" } { "↓ JSON Lines" }
            }
        }
        @if let Some(point) = &run.forked_from { (forks::source(point)) }
        #standing data-live { (progress_summary(&run)) (remarks(&run)) }
        #scores data-live {
            @if !run.metrics.is_empty() { (metrics(&run)) }
            @for (name, score) in run.scores.iter().take(SCORES_SHOWN) { (score_card(&run, name, score)) }
            @if run.scores.len() > SCORES_SHOWN { p.muted { "The exports have all " (run.scores.len()) " scores." } }
        }
        (table)
    };
    let may_change = run.state == RunState::Paused || !run.is_at_rest();
    Ok(Page::new(&run.name, body).live(may_change))
}

fn progress_summary(run: &RunStatus) -> Markup {
    let trials = &run.trials;
    let states = [
        ("completed", trials.completed),
        ("errored", trials.errored),
        ("running", trials.running),
        ("pending", trials.pending),
        ("cancelled", trials.cancelled),
    ];
    let counts = html! {
        @for (state, trials) in states.into_iter().filter(|(_, trials)| *trials > 0) {
            a.item href=(Selection { state: state.into(), ..Selection::all(&run.id) }.table_address()) {
                (count(trials)) " " (state)
            }
        }
    };
    let tools = run.tools.iter().map(|tool| match tool {
        ToolRecord::Inline { key, .. } | ToolRecord::Builtin { key } | ToolRecord::Function { key, .. } => key.clone(),
        ToolRecord::Library { key, version } => format!("{key} (version {version})"),
    });
    html! {
        section.card {
            dl.facts {
                (fact("State", words::state(run.state)))
                (fact("Trials", counts))
                (fact("Tokens", words::tokens(&run.usage)))
                @if run.usage.cost.is_some() { (fact("Cost", number(run.usage.cost))) }
                @if !run.reuses.is_empty() {
                    (fact("Reused calls", html! {
                        (count(run.reused_calls)) " from "
                        @for source in run.reuses.iter().take(3) { a.item.mono href=(words::run_address(source)) { (source) } }
                    }))
                }
                (fact("Time", words::duration(run.seconds)))
                (fact("Started", words::started(run)))
                @if let Some(owner) = &run.owner { (fact("Owner", owner)) }
                @if run.priority != 0 { (fact("Priority", run.priority)) }
                (fact("Id", html! { span.mono { (run.id) } }))
                @for agent in &run.agents {
                    (fact("Agent", html! { span title=(agent.package) { (agent.name) " " (agent.version) } }))
                }
                @if !run.tools.is_empty() { (fact("Tools", Vec::from_iter(tools).join(", "))) }
                @for source in run.sources.iter().take(3) {
                    (fact("Tasks", words::visible(&format!("{} at {:.12}", source.url, source.commit))))
                }
                @for (image, pin) in run.images.iter().take(3) {
                    (fact("Image", html! { span title=(pin) { (image) } }))
                }
            }
            (charts::progress(trials))
        }
    }
}

fn remarks(run: &RunStatus) -> Markup {
    html! {
        @if let Some(reason) = run.waiting.as_ref().or(run.reason.as_ref()) {
            p.notice.warn { b { @if run.state == RunState::Paused { "Paused: " } @else { "Waiting: " } } (reason) }
        }
        @for missed in &run.missed { p.notice.bad { b { "Requirement missed: " } (missed) } }
        @if !run.problems.is_empty() {
            .notice.bad {
                b { "Errored and unscored trials are left out of the means." }
                @if run.state == RunState::Completed {
                    " To try them again: " code { "evalq retry " (run.id) }
                }
                ul { @for problem in &run.problems { li { (words::visible(problem)) } } }
            }
        }
        @if !run.skipped.is_empty() {
            details.notice #skipped {
                summary { b { "Skipped: " } (count(run.skipped.len() as u64)) " of the tasks, which evalq cannot run." }
                ul { @for task in &run.skipped { li { b { (words::visible(&task.id)) } ": " (words::visible(&task.reason)) } } }
            }
        }
        @for advice in run.advice() { p.notice { (advice) } }
        @for note in &run.notes { p.notice { b { "Note: " } (note) } }
    }
}

fn metrics(run: &RunStatus) -> Markup {
    let shown = || run.metrics.iter().take(METRICS_SHOWN);
    html! {
        section.card #metrics {
            h2 { "Metrics" }
            dl.facts {
                @for (name, metric) in shown() {
                    (fact(name, html! {
                        b { (number(metric.value)) }
                        @if let Some(trials) = metric.left_out { span.muted { " without " (count(trials)) " of the trials" } }
                    }))
                }
            }
            @for (name, metric) in shown() {
                @if let Some(error) = &metric.error {
                    .notice.bad { b { (name) " has no value" } pre { (words::visible(error)) } }
                }
            }
            @if run.metrics.len() > METRICS_SHOWN {
                p.muted { code { "evalq status" } " has all " (run.metrics.len()) " metrics." }
            }
        }
    }
}

fn score_card(run: &RunStatus, name: &str, score: &ScoreSummary) -> Markup {
    let all = [score].into_iter().chain(score.groups.values().take(GROUPS_SHOWN));
    let axis = Axis::covering(all.flat_map(|score| score.ci95.into_iter().flatten().chain(score.mean)));
    let valued = |value: String| Selection { score: name.into(), value, ..Selection::all(&run.id) }.table_address();
    let causes = [("No answer read", Cause::Unread, score.unread), ("Timed out", Cause::TimedOut, score.timed_out)];
    html! {
        section.card {
            .halves {
                div {
                    h2 { (name) @if run.partial { " " span.badge.warn { "partial" } } }
                    p.figure {
                        b { (number(score.mean)) }
                        @if score.stderr.is_some() { span.muted { " ± " (number(score.stderr)) " stderr" } }
                    }
                    (axis.error_bar(score.mean, score.ci95))
                    .ends { span { (words::value(axis.low)) } span { (words::value(axis.high)) } }
                    dl.facts {
                        (fact("95% interval", interval(score.ci95)))
                        (fact("Scored", count(score.scored)))
                        @if score.unscored > 0 {
                            (fact("Unscored", html! { a href=(valued("unscored".into())) { (count(score.unscored)) } }))
                        }
                        @for (label, cause, trials) in causes {
                            @if trials > 0 { (fact(label, html! { a href=(valued(cause.to_string())) { (count(trials)) } })) }
                        }
                        @for (reduce, score) in &score.reductions { (fact(reduce, words::estimate(score.mean, score.stderr))) }
                        @if let Some(average) = score.macro_average {
                            (fact("Macro-average", words::estimate(average.mean, average.stderr)))
                        }
                        @if score.worst_case.is_some() { (fact("With lost trials as 0", number(score.worst_case))) }
                    }
                }
                @if !score.histogram.is_empty() { (histogram(&score.histogram, valued)) }
            }
            @if !score.groups.is_empty() { (groups(run, name, score, axis)) }
        }
    }
}

fn histogram(bins: &[Bin], address: impl Fn(String) -> String) -> Markup {
    let tallest = bins.iter().map(|bin| bin.count).max().unwrap_or_default();
    html! {
        .histogram {
            h3 { "Trials by value" }
            @for &Bin { low, high, count: trials } in bins {
                @let range = if low == high { format!("{low:?}") } else { format!("{low:?}..{high:?}") };
                a href=[(trials > 0).then(|| address(range))] {
                    span.num { (words::value(low)) @if low != high { " to " (words::value(high)) } }
                    (charts::bar(trials, tallest))
                    span.num { (count(trials)) }
                }
            }
        }
    }
}

fn groups(run: &RunStatus, name: &str, score: &ScoreSummary, axis: Axis) -> Markup {
    let total = score.groups.len();
    let mut shown = Vec::from_iter(score.groups.iter().take(GROUPS_SHOWN));
    shown.sort_by_key(|(group, _)| *group);
    let rows = html! {
        @for (group, score) in shown {
            tr {
                @let members = Selection { group: group.clone(), ..Selection::all(&run.id) };
                td.label { a href=(members.table_address()) { (words::excerpt(group)) } }
                td.wide { (axis.error_bar(score.mean, score.ci95)) }
                td.num { b { (number(score.mean)) } }
                td.num { (interval(score.ci95)) }
                td.num { (count(score.scored)) }
            }
        }
    };
    html! {
        details.groups id={ "groups-" (name) } open[total <= GROUPS_OPEN] {
            summary {
                "By group" @if total > GROUPS_SHOWN { " (the first " (GROUPS_SHOWN) " of " (count(total as u64)) ")" }
            }
            (table(["Group", "", "#Mean", "#95% interval", "#Scored"], rows))
        }
    }
}
