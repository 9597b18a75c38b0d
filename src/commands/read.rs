//! The commands that print runs, trials and workers.

use std::io::Write;

use evalq_coordinator::api::LARGEST_PAGE;
use evalq_coordinator::export::GridFormat;
use evalq_core::report::RunStatus;
use evalq_core::trial::{RunState, TrialRecord};
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::block_in_place;

use crate::app::App;
use crate::cli::SafetyArgs;
use crate::client::ApiCall;
use crate::display::{self, analysis, lists, summary, transcript};
use crate::exit::{Exit, Failure, Outcome};

const RUNS_SHOWN: usize = 30;

pub async fn runs(app: &App, limit: Option<usize>) -> Outcome {
    if limit == Some(0) {
        return Err(Failure::bad_input("--limit must be at least 1"));
    }
    let (client, limit) = (app.client().await?, limit.unwrap_or(if app.json { usize::MAX } else { RUNS_SHOWN }));
    let mut runs: Vec<RunStatus> = Vec::new();
    loop {
        let (after, size) = (runs.last().map(|run| &run.id), LARGEST_PAGE.min(limit - runs.len()));
        let query = [("limit", Some(size.to_string())), ("after", after.map(ToString::to_string))];
        let page: Vec<RunStatus> = client.json(ApiCall::get(&["runs"]).query(query)).await?;
        let last = page.len() < LARGEST_PAGE;
        runs.extend(page);
        if last {
            return app.print(&runs, |runs| lists::runs(runs));
        }
    }
}

pub async fn status(app: &App, run: &str) -> Outcome {
    let run = app.client().await?.status(run).await?;
    let exit = Exit::of(&run);
    summary::print(app.json, &[run]).map(|_| exit)
}

pub async fn eval(app: &App, run: &str) -> Outcome {
    let eval: Value = app.client().await?.json(ApiCall::get(&["runs", run, "eval"])).await?;
    app.print(&eval, |eval| format!("{eval:#}"))
}

pub async fn table(app: &App, runs: &[String], scores: &[String], format: GridFormat) -> Outcome {
    let (scores, format) =
        ((!scores.is_empty()).then(|| scores.join(",")), if app.json { GridFormat::Json } else { format });
    let call = ApiCall::get(&["table"]).query((("runs", runs.join(",")), ("scores", scores), ("format", format)));
    copy_output(app.client().await?.stream(call).await?, tokio::io::stdout()).await
}

pub async fn copy_output(mut from: impl AsyncBufRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Outcome {
    tokio::io::copy_buf(&mut from, &mut to).await?;
    to.flush().await?;
    Ok(Exit::Fine)
}

pub async fn results(app: &App, run: &str) -> Outcome {
    let client = app.client().await?;
    let id = client.status(run).await?.id;
    let (mut out, mut printed) = (tokio::io::BufWriter::with_capacity(1 << 18, tokio::io::stdout()), 0_u64);
    // A coordinator hangs up on a reader that stalls, as a pager does, so the rest is asked for again.
    'asking: loop {
        let mut lines = client.stream(ApiCall::get(&["runs", &id.0, "results"]).query([("offset", printed)])).await?;
        let (before, mut line) = (printed, Vec::new());
        loop {
            line.clear();
            match lines.read_until(b'\n', &mut line).await {
                Ok(0) => break 'asking,
                Ok(_) => {}
                Err(_) if printed > before => break,
                Err(error) => return out.flush().await.and(Err(error)).map_err(Failure::from),
            }
            // With `--json` it is one value, still without holding the run in memory.
            if app.json {
                out.write_all(if printed == 0 { "[" } else { "," }.as_bytes()).await?;
            }
            out.write_all(&line).await?;
            printed += 1;
        }
    }
    copy_output(if app.json { "]\n" } else { "" }.as_bytes(), out).await
}

pub async fn follow(app: &App, run: &str, after: Option<u32>) -> Outcome {
    let client = app.client().await?;
    let (id, mut separator) = (client.status(run).await?.id, "");
    let print = |text: &str| block_in_place(|| std::io::stdout().write_all(text.as_bytes()));
    let print_trial = |cursor, keys: &str| {
        let cursor = after.map(|_| format!(r#""cursor":{cursor},"#)).unwrap_or_default();
        print(&format!("{}{{{cursor}{keys}\n", std::mem::replace(&mut separator, if app.json { "," } else { "" })))
    };
    print(if app.json { "[" } else { "" })?;
    let run = client.finished_trials(&id, after.unwrap_or(0), print_trial).await?;
    print(if app.json { "]\n" } else { "" })?;
    if run.state != RunState::Completed {
        let why = run.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        display::note(&format!("run {id} is {}{why}", run.state));
    }
    Ok(Exit::after_waiting(&[run]))
}

pub async fn show(app: &App, run: &str, sample: &str, epoch: Option<u32>) -> Outcome {
    let query = [
        ("sample", Some(sample.into())),
        ("offset", epoch.map(|epoch| (epoch - 1).to_string())),
        ("limit", epoch.map(|_| "1".into())),
    ];
    let client = app.client().await?;
    let mut lines = client.stream(ApiCall::get(&["runs", run, "results"]).query(query)).await?.lines();
    let mut trials: Vec<TrialRecord> = Vec::new();
    while let Some(line) = lines.next_line().await? {
        trials.push(serde_json::from_str(&line).map_err(Failure::service)?);
    }
    match trials.as_slice() {
        [] => Err(Failure::bad_input("the run does not have that many epochs")),
        [only] => app.print(only, transcript::trial),
        _ => app.print(&trials, |trials| Vec::from_iter(trials.iter().map(transcript::trial)).join("\n\n")),
    }
}

pub async fn compare(app: &App, a: &str, b: &str) -> Outcome {
    app.print(
        &app.client().await?.json(ApiCall::get(&["compare"]).query([("a", a), ("b", b)])).await?,
        analysis::comparison,
    )
}

pub async fn safety(app: &App, runs: &SafetyArgs) -> Outcome {
    app.print(&app.client().await?.json(ApiCall::get(&["safety"]).query(runs)).await?, analysis::safety)
}

pub async fn workers(app: &App) -> Outcome {
    app.require_cluster("workers")?;
    app.print(&app.client().await?.json::<Vec<_>>(ApiCall::get(&["workers"])).await?, |workers| lists::workers(workers))
}
