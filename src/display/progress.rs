//! Shows progress until the runs stop: a bar for each on a terminal, and an occasional line anywhere else.
//! With `EVALQ_PROGRESS=json`, the program that started evalq gets each update, and shows it in its own way.

use std::io::{IsTerminal, Write};

use evalq_core::report::RunStatus;
use evalq_core::trial::RunId;
use futures::future::try_join_all;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;
use tokio::time::Instant;

use super::{count, duration, inform, number, one_line};
use crate::client::Client;
use crate::exit::Failure;

/// Seconds between updates.
const TERMINAL_INTERVAL: f64 = 0.25;
const LOG_INTERVAL: f64 = 10.0;

enum Output {
    Bar(ProgressBar),
    Log,
    Json,
}

impl Output {
    fn show(&self, id: &RunId, done: u64, total: u64, text: String) {
        match self {
            Self::Bar(bar) => {
                bar.set_length(total);
                bar.set_position(done);
                bar.set_message(text);
            }
            Self::Log => inform(&format!("{id}: {text}")),
            Self::Json => {
                let line =
                    format!("evalq progress: {}\n", json!({"id": id, "done": done, "total": total, "text": text}));
                // The reader has died, and a run must not go on spending with nobody to stop it.
                if std::io::stderr().write_all(line.as_bytes()).is_err() {
                    let _ = kill_process(getpid(), Signal::TERM);
                }
            }
        }
    }
}

pub async fn follow(client: &Client, runs: &[RunId]) -> Result<Vec<RunStatus>, Failure> {
    if std::env::var_os("EVALQ_PROGRESS").is_some_and(|format| format == "json") {
        // At once, so that the reader knows which runs to pause.
        runs.iter().for_each(|run| Output::Json.show(run, 0, 0, "starting".into()));
        return try_join_all(runs.iter().map(|run| follow_one(client, run, Output::Json))).await;
    }
    let bars = std::io::stderr().is_terminal().then(MultiProgress::new);
    let style = ProgressStyle::with_template("{prefix} {bar:12.cyan/dim} {wide_msg}").map_err(Failure::service)?;
    let following = runs.iter().map(|run| {
        let bar = ProgressBar::new(1)
            .with_style(style.clone())
            .with_prefix(run.0.clone())
            .with_finish(ProgressFinish::AndClear);
        follow_one(client, run, bars.as_ref().map_or(Output::Log, |bars| Output::Bar(bars.add(bar))))
    });
    try_join_all(following).await
}

async fn follow_one(client: &Client, id: &RunId, output: Output) -> Result<RunStatus, Failure> {
    let interval = if matches!(output, Output::Log) { LOG_INTERVAL } else { TERMINAL_INTERVAL };
    let mut first = None;
    let show = |run: &RunStatus| {
        let done = run.trials.finished();
        let (since, done_before) = *first.get_or_insert((Instant::now(), done));
        let pace = (done > done_before).then(|| since.elapsed().as_secs_f64() / (done - done_before) as f64);
        let line = describe(run, pace.map(|pace| pace * (run.trials.total - done) as f64));
        output.show(id, done, run.trials.total, line);
    };
    client.follow(id, interval, show).await
}

fn describe(run: &RunStatus, seconds_left: Option<f64>) -> String {
    let trials = run.trials;
    let mut parts = vec![format!("{}/{} done", count(trials.finished()), count(trials.total))];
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
