//! Tables of runs, workers and library tools.

use evalq_backends::store::LibraryEntry;
use evalq_core::report::{RunStatus, WorkerStatus};

use super::{count, number, summary, table};

const SCORES_SHOWN: usize = 4;

pub fn trials(run: &RunStatus) -> String {
    let errored =
        if run.trials.errored > 0 { format!(", {} errored", count(run.trials.errored)) } else { String::new() };
    format!("{}/{}{errored}", count(run.trials.completed), count(run.trials.total))
}

pub fn scores(run: &RunStatus) -> String {
    let shown = run.scores.iter().take(SCORES_SHOWN).map(|(name, score)| {
        let error = score.stderr.map(|stderr| format!(" ± {}", number(Some(stderr)))).unwrap_or_default();
        let unscored = if score.unscored > 0 { format!(" ({} unscored)", score.unscored) } else { String::new() };
        format!("{name} {}{error}{unscored}", number(score.mean))
    });
    let metrics =
        run.metrics.iter().take(SCORES_SHOWN).map(|(name, metric)| format!("{name} {}", number(metric.value)));
    Vec::from_iter(shown.chain(metrics)).join(", ")
        + if run.partial && !run.scores.is_empty() { " (partial)" } else { "" }
}

pub fn runs(runs: &[RunStatus]) -> String {
    if runs.is_empty() {
        return "No runs yet. Start with: evalq init my-eval".into();
    }
    let row = |run: &RunStatus| {
        let created = run.created_at.chars().take(16).collect::<String>().replace('T', " ");
        let (name, model) = (format!("{} {}", run.name, summary::params(run)), run.model.clone().unwrap_or_default());
        [run.id.0.clone(), created, name, model, run.state.to_string(), trials(run), scores(run)]
    };
    table(["run", "created (UTC)", "name", "model", "state", "trials", "scores"], runs.iter().map(row))
}

pub fn workers(workers: &[WorkerStatus]) -> String {
    if workers.is_empty() {
        return "No live workers. Start one with: evalq worker".into();
    }
    let row = |worker: &WorkerStatus| {
        let load = format!("{}/{}", worker.holding.values().sum::<usize>(), worker.concurrency);
        let holding = Vec::from_iter(worker.holding.iter().map(|(run, count)| format!("{count} of {run}"))).join(", ");
        [worker.id.clone(), worker.host.clone(), worker.version.clone(), load, holding, worker.capabilities.join(" ")]
    };
    table(["worker", "host", "version", "trials", "holding", "has"], workers.iter().map(row))
}

pub fn tools(tools: &[LibraryEntry]) -> String {
    let row = |LibraryEntry { key, version, tool }: &LibraryEntry| {
        let native = tool.entry.native.as_ref().map(|_| "Run by the provider".into());
        [key.clone(), version.to_string(), tool.entry.description.clone().or(native).unwrap_or_default()]
    };
    table(["tool", "version", "description"], tools.iter().map(row))
}
