//! Follows runs until they are at rest: a bar for each on a terminal, and an occasional line anywhere else.

use std::io::IsTerminal;

use evalq_core::report::RunStatus;
use evalq_core::trial::RunId;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::Instant;

use super::{count, duration, note, number, one_line};
use crate::client::Client;
use crate::exit::Failure;

/// Seconds between updates.
const ON_A_TERMINAL: f64 = 0.25;
const IN_A_LOG: f64 = 10.0;

pub async fn follow(client: &Client, runs: &[RunId]) -> Result<Vec<RunStatus>, Failure> {
    let bars = std::io::stderr().is_terminal().then(MultiProgress::new);
    let style = ProgressStyle::with_template("{prefix} {bar:12.cyan/dim} {wide_msg}").map_err(Failure::service)?;
    let following = runs.iter().map(|run| {
        let bar = ProgressBar::new(1)
            .with_style(style.clone())
            .with_prefix(run.0.clone())
            .with_finish(ProgressFinish::AndClear);
        follow_one(client, run, bars.as_ref().map(|bars| bars.add(bar)))
    });
    futures::future::try_join_all(following).await
}

async fn follow_one(client: &Client, id: &RunId, bar: Option<ProgressBar>) -> Result<RunStatus, Failure> {
    let interval = if bar.is_some() { ON_A_TERMINAL } else { IN_A_LOG };
    let mut first = None;
    let show = |run: &RunStatus| {
        let done = run.trials.completed + run.trials.errored;
        let (since, done_before) = *first.get_or_insert((Instant::now(), done));
        let pace = (done > done_before).then(|| since.elapsed().as_secs_f64() / (done - done_before) as f64);
        let line = describe(run, pace.map(|pace| pace * (run.trials.total - done) as f64));
        match &bar {
            Some(bar) => {
                bar.set_length(run.trials.total);
                bar.set_position(done);
                bar.set_message(line);
            }
            None => note(&format!("{id}: {line}")),
        }
    };
    client.follow(id, interval, show).await
}

fn describe(run: &RunStatus, seconds_left: Option<f64>) -> String {
    let trials = run.trials;
    let mut parts = vec![format!("{}/{} done", count(trials.completed + trials.errored), count(trials.total))];
    if let Some(reason) = run.waiting.as_ref().or(run.reason.as_ref()) {
        parts.push(reason.clone());
    }
    parts.push(format!("{} running", trials.running));
    parts.extend((trials.errored > 0).then(|| format!("{} errored", trials.errored)));
    parts.extend(run.scores.first().map(|(name, score)| format!("{name} {}", number(score.mean))));
    parts.extend(seconds_left.map(|left| format!("{} left", duration(left))));
    parts.push(format!("{} tokens", count(run.usage.tokens())));
    one_line(&parts.join(", "))
}
