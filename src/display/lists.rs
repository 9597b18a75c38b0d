//! Tables of runs, files, workers, tokens and library tools.

use evalq_backends::store::LibraryEntry;
use evalq_coordinator::api::TokenStatus;
use evalq_core::files::{FileKind, TrialFile};
use evalq_core::report::{RunStatus, WorkerStatus};

use super::{count, estimate, number, summary, table};

const SCORES_SHOWN: usize = 4;

pub fn trials(run: &RunStatus) -> String {
    let errored =
        if run.trials.errored > 0 { format!(", {} errored", count(run.trials.errored)) } else { String::new() };
    format!("{}/{}{errored}", count(run.trials.completed), count(run.trials.total))
}

pub fn scores(run: &RunStatus) -> String {
    let shown = run.scores.iter().take(SCORES_SHOWN).map(|(name, score)| {
        let unscored = if score.unscored > 0 { format!(" ({} unscored)", score.unscored) } else { String::new() };
        format!("{name} {}{unscored}", estimate(score.mean, score.stderr))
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
    let columns = if runs.iter().any(|run| run.owner.is_some()) { 8 } else { 7 };
    let row = |run: &RunStatus| {
        let (name, model) = (format!("{} {}", run.name, summary::params(run)), run.model.clone().unwrap_or_default());
        let (created, owner) = (minute(&run.created_at), run.owner.clone().unwrap_or("operator".into()));
        let cells = [run.id.0.clone(), created, name, model, run.state.to_string(), trials(run), scores(run), owner];
        cells.into_iter().take(columns)
    };
    let titles = ["run", "created (UTC)", "name", "model", "state", "trials", "scores", "owner"];
    table(titles.into_iter().take(columns), runs.iter().map(row))
}

fn minute(time: &str) -> String {
    time.chars().take(16).collect::<String>().replace('T', " ")
}

pub fn tokens(tokens: &[TokenStatus]) -> String {
    if tokens.is_empty() {
        return "No tokens yet. Make one with: evalq tokens create NAME".into();
    }
    let of = |spent: String, limit: Option<String>| limit.map_or(spent.clone(), |limit| format!("{spent} of {limit}"));
    let row = |TokenStatus { name, created_at, revoked, limit, spent, .. }: &TokenStatus| {
        let state = match limit.reached(spent.tokens, spent.cost) {
            _ if *revoked => "revoked",
            Some(_) => "at its limit",
            None => "active",
        };
        let tokens = of(count(spent.tokens), limit.tokens.map(count));
        let cost = of(format!("{:.4}", spent.cost), limit.cost.map(|cost| cost.to_string()));
        [name.clone(), minute(created_at), state.into(), tokens, cost]
    };
    table(["name", "created (UTC)", "state", "tokens spent", "cost"], tokens.iter().map(row))
}

/// A folder is shown only if it is empty.
pub fn files(files: &[TrialFile]) -> String {
    let shown = files.iter().filter(|file| file.kind != FileKind::Folder || file.holds == Some(Vec::new()));
    let rows = Vec::from_iter(shown.map(|file| {
        let path = match (file.kind, &file.target) {
            (FileKind::Folder, _) => format!("{}/", file.path),
            (_, Some(target)) => format!("{} -> {target}", file.path),
            _ => file.path.clone(),
        };
        let after = file.scorer.as_ref().map_or("agent".into(), |scorer| format!("scorer {scorer}"));
        [path, file.size.map(count).unwrap_or_default(), after, file.left_out.clone().unwrap_or_default()]
    }));
    if rows.is_empty() { "No files.".into() } else { table(["added or changed", "bytes", "after", "left out"], rows) }
}

pub fn workers(workers: &[WorkerStatus]) -> String {
    if workers.is_empty() {
        return "No live workers. Start one with: evalq worker".into();
    }
    let row = |worker: &WorkerStatus| {
        let load = format!("{}/{}", worker.trials(), worker.concurrency);
        let holding = Vec::from_iter(worker.holding.iter().map(|(run, count)| format!("{count} of {run}"))).join(", ");
        [worker.id.clone(), worker.host.clone(), worker.version.clone(), load, holding, worker.capabilities.join(" ")]
    };
    let troubles =
        |worker: &WorkerStatus| String::from_iter(worker.troubles().iter().map(|it| format!("\n{}: {it}", worker.id)));
    table(["worker", "host", "version", "trials", "holding", "has"], workers.iter().map(row))
        + &String::from_iter(workers.iter().map(troubles))
}

pub fn tools(tools: &[LibraryEntry]) -> String {
    let row = |LibraryEntry { key, version, tool }: &LibraryEntry| {
        let native = tool.entry.native.as_ref().map(|_| "Run by the provider".into());
        [key.clone(), version.to_string(), tool.entry.description.clone().or(native).unwrap_or_default()]
    };
    table(["tool", "version", "description"], tools.iter().map(row))
}
