//! A run's summary, and the one table of a sweep.

use evalq_core::fork::ForkPoint;
use evalq_core::report::{MacroAverage, Metric, RunStatus, ScoreSummary};
use evalq_core::trial::{EndedBy, RunState};
use evalq_core::words::{is_replay, plain};

use super::{count, counted, duration, interval, lists, number, one_line, print_as, table};
use crate::exit::Outcome;

const GROUPS_SHOWN: usize = 100;

/// As JSON, one run is an object and several are a list.
pub fn print(json: bool, runs: &[RunStatus]) -> Outcome {
    match runs {
        [run] => print_as(json, run, one),
        _ => print_as(json, &runs, |runs| sweep(runs)),
    }
}

pub fn model(run: &RunStatus) -> String {
    match run.model.as_deref() {
        Some(model) if is_replay(Some(model)) => format!("{model} (recorded turns, not a model)"),
        model => model.unwrap_or("no model").into(),
    }
}

pub fn params(run: &RunStatus) -> String {
    let pair = |(name, value): (&String, &serde_json::Value)| format!("{name}={}", plain(value));
    Vec::from_iter(run.params.iter().map(pair)).join(" ")
}

fn one(run: &RunStatus) -> String {
    let trials = run.trials;
    let counts = [
        (trials.completed, "completed"),
        (trials.errored, "errored"),
        (trials.running, "running"),
        (trials.pending, "pending"),
        (trials.cancelled, "cancelled"),
    ];
    let counts =
        counts.iter().filter(|(count, _)| *count > 0).map(|(amount, state)| format!("{} {state}", count(*amount)));
    let cost = run.usage.cost.map(|cost| format!(", cost {cost:.4}")).unwrap_or_default();
    let estimated = if run.usage.estimated { " (estimated)" } else { "" };
    let mut lines = vec![
        one_line(&format!("{} on {} {}", run.name, model(run), params(run))),
        format!("Run {} is {}, after {}.", run.id, run.state, duration(run.seconds)),
        format!("{}: {}", counted(trials.total, "trial"), Vec::from_iter(counts).join(", ")),
        format!(
            "Tokens: {} in, {} out{cost}{estimated}",
            count(run.usage.input_tokens),
            count(run.usage.output_tokens)
        ),
    ];
    lines.extend(run.forked_from.iter().map(|ForkPoint { run, sample_id, epoch, turn }| {
        one_line(&format!("Forked from run {run}, sample {sample_id}, epoch {epoch}, after turn {turn}"))
    }));
    lines.extend(
        (!run.reuses.is_empty() || run.forked_from.is_some())
            .then(|| format!("Reused calls: {}", count(run.reused_calls))),
    );
    lines.extend(run.owner.iter().map(|owner| format!("Owner: {owner}")));
    lines.extend((run.priority != 0).then(|| format!("Priority: {}", run.priority)));
    lines.extend(run.agents.iter().map(|agent| format!("Agent: {} {}", agent.name, agent.version)));
    // A full context or a limit would otherwise look like a wrong answer.
    if run.ended_by.keys().any(|ending| !matches!(ending, EndedBy::Reply | EndedBy::Submit)) {
        let endings = run.ended_by.iter().map(|(ending, amount)| format!("{ending} {}", count(*amount)));
        lines.push(format!("Ended by: {}", Vec::from_iter(endings).join(", ")));
    }
    if !run.scores.is_empty() {
        lines.extend([String::new(), scores(run)]);
    }
    if !run.metrics.is_empty() {
        lines.extend([String::new(), metrics(run)]);
    }
    let remarks = remarks(run);
    if !remarks.is_empty() {
        lines.extend([String::new(), remarks.join("\n")]);
    }
    lines.join("\n")
}

fn scores(run: &RunStatus) -> String {
    let has_unscored_or_errored = run.scores.values().any(|score| score.worst_case.is_some() || score.unscored > 0);
    let columns = if has_unscored_or_errored { 7 } else { 5 };
    let row = |name: String, score: &ScoreSummary| {
        let (scored, unscored) = (count(score.scored), count(score.unscored));
        let cells = [
            name,
            number(score.mean),
            number(score.stderr),
            interval(score.ci95),
            scored,
            unscored,
            number(score.worst_case),
        ];
        cells.into_iter().take(columns)
    };
    let rows = run.scores.iter().flat_map(|(name, score)| {
        let groups =
            score.groups.iter().take(GROUPS_SHOWN).map(move |(group, score)| row(format!("{name} / {group}"), score));
        let reduced = score.reductions.iter().map(|(reduce, score)| (format!("{name} {reduce}"), score));
        let whole =
            reduced.chain(score.reductions.is_empty().then(|| (name.clone(), score))).flat_map(|(name, score)| {
                let average = score.macro_average.map(|MacroAverage { mean, stderr, ci95 }| {
                    let (scored, unscored) = (score.scored, score.unscored);
                    row(
                        format!("{name} macro"),
                        &ScoreSummary { mean, stderr, ci95, scored, unscored, ..Default::default() },
                    )
                });
                [row(name, score)].into_iter().chain(average)
            });
        Vec::from_iter(whole.chain(groups))
    });
    let title = if run.partial { "partial score" } else { "score" };
    table([title, "mean", "stderr", "95% interval", "scored", "unscored", "worst case"].into_iter().take(columns), rows)
}

fn metrics(run: &RunStatus) -> String {
    let columns = if run.metrics.values().any(|metric| metric.left_out.is_some()) { 3 } else { 2 };
    let rows = run.metrics.iter().map(|(name, metric)| {
        [name.clone(), number(metric.value), metric.left_out.map(count).unwrap_or_default()].into_iter().take(columns)
    });
    table(["metric", "value", "trials left out"].into_iter().take(columns), rows)
}

/// A line for each of the first tasks that were left out.
pub fn skipped(tasks: &[evalq_core::report::Skipped]) -> impl Iterator<Item = String> {
    const SHOWN: usize = 20;
    let more = (tasks.len() > SHOWN).then(|| format!("Skipped {} tasks in all; --json has them all.", tasks.len()));
    tasks.iter().take(SHOWN).map(|task| format!("Skipped {}: {}", task.id, task.reason)).chain(more)
}

/// What went wrong, and what to do next.
fn remarks(run: &RunStatus) -> Vec<String> {
    let mut remarks = Vec::from_iter(run.waiting.as_ref().or(run.reason.as_ref()).map(|reason| match run.state {
        RunState::Paused => format!("Paused: {reason}"),
        _ => format!("Waiting: {reason}"),
    }));
    remarks.extend(run.problems.iter().cloned());
    remarks.extend(run.advice());
    if let dropped @ 1.. = run.usage.dropped_calls {
        remarks
            .push(format!("Model calls that stopping workers dropped, which may be billed: {dropped}. See --grace."));
    }
    remarks.extend(run.notes.iter().map(|note| format!("Note: {note}")));
    remarks.extend(run.sources.iter().take(3).map(|it| format!("Tasks from {} at {}", it.url, it.commit)));
    remarks.extend(skipped(&run.skipped));
    remarks.extend(run.missed.iter().map(|missed| format!("Requirement missed: {missed}")));
    if run.scores.values().any(|score| score.groups.len() > GROUPS_SHOWN) {
        remarks.push(format!("Only the first {GROUPS_SHOWN} groups are shown; --json has them all."));
    }
    match run.state {
        RunState::Paused => remarks.push(format!("To go on: evalq resume {}", run.id)),
        RunState::Completed if run.trials.errored > 0 => {
            remarks.push(format!("Errored trials are not in the mean. To run them again: evalq retry {}", run.id));
        }
        RunState::Completed if run.scores.values().any(|score| score.unscored > 0) => {
            remarks.push(format!("Unscored trials are not in the mean. To score them again: evalq retry {}", run.id));
        }
        _ => {}
    }
    let mut remarks = Vec::from_iter(remarks.iter().map(|remark| one_line(remark)));
    // A traceback keeps its lines, indented so that none looks like a line of the summary.
    remarks.extend(run.metrics.iter().filter_map(|(name, metric)| {
        let why = metric.error.as_ref()?.trim_end().replace('\n', "\n  ");
        Some(format!("Metric `{}` has no value: {why}", one_line(name)))
    }));
    if run.metrics.values().any(Metric::has_failed) {
        remarks.push(format!("To compute the metrics with corrected code: evalq rescore {} EVAL", run.id));
    }
    remarks
}

fn sweep(runs: &[RunStatus]) -> String {
    let rows = runs.iter().map(|run| {
        let (id, state) = (run.id.0.clone(), run.state.to_string());
        [id, run.name.clone(), model(run), params(run), state, lists::trials(run), lists::scores(run)]
    });
    let remarks = runs.iter().flat_map(|run| remarks(run).into_iter().map(|remark| format!("\n{}: {remark}", run.id)));
    let mut next =
        format!("\n\nFor a table: evalq table {}", Vec::from_iter(runs.iter().map(|run| &*run.id.0)).join(" "));
    if let Some([a, b]) = runs.array_windows().find(|[a, b]| a.name == b.name && !a.partial && !b.partial) {
        next += &format!("\nTo test a difference: evalq compare {} {}", a.id, b.id);
    }
    let table = table(["run", "eval", "model", "params", "state", "trials", "scores (mean ± stderr)"], rows);
    table + &String::from_iter(remarks) + &next
}
