//! `doctor`: what this machine lacks, and the command that fixes it.

use std::time::Duration;

use evalq_backends::objects;
use evalq_backends::store::Store;
use evalq_core::plan::SandboxKind;
use evalq_core::report::WorkerStatus;
use evalq_core::runtime::{RuntimeSettings, SandboxRuntime};
use evalq_worker::sandboxes::Sandboxes;
use serde::Serialize;

use super::serve::Addresses;
use crate::app::App;
use crate::client::ApiCall;
use crate::display;
use crate::exit::{Exit, Failure, Outcome};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct CheckResult {
    check: &'static str,
    ok: bool,
    /// Whether evalq, as it is set up, cannot work without it. Some evals need no sandbox and no key.
    required: bool,
    detail: String,
}

fn check_result(check: &'static str, required: bool, result: Result<String, String>) -> CheckResult {
    CheckResult { check, required, ok: result.is_ok(), detail: result.unwrap_or_else(|why| why) }
}

async fn reach<T, E: ToString>(check: &'static str, attempt: impl Future<Output = Result<T, E>>) -> CheckResult {
    let result = match tokio::time::timeout(CHECK_TIMEOUT, attempt).await {
        Ok(result) => result.map(|_| "answers".into()).map_err(|error| error.to_string()),
        Err(_) => Err("no answer; check its URL, and that it is running".into()),
    };
    check_result(check, true, result)
}

pub async fn doctor(app: Result<App, Failure>, json: bool) -> Outcome {
    let (checks, if_broken) = match app {
        Ok(app) => (examine(&app).await, Exit::Service),
        Err(failure) => (vec![check_result("settings", true, Err(failure.message))], failure.exit),
    };
    display::print_as(json, &checks, |checks| {
        let verdict = |result: &CheckResult| match (result.ok, result.required) {
            (true, _) => "ok",
            (false, true) => "broken",
            (false, false) => "missing",
        };
        let rows = checks.iter().map(|result| [result.check.into(), verdict(result).into(), result.detail.clone()]);
        display::table(["check", "state", "detail"], rows)
    })?;
    Ok(if checks.iter().any(|result| result.required && !result.ok) { if_broken } else { Exit::Fine })
}

/// Those with a key or an entry in the settings. A built-in local server needs neither, but may not be running.
fn providers(app: &App) -> Result<String, String> {
    let set_up = app.catalogue.endpoints().filter(|(name, endpoint)| {
        endpoint.key.as_ref().is_ok_and(|key| key.is_some() || app.settings.providers.contains_key(*name))
    });
    match Vec::from_iter(set_up.map(|(name, _)| name)).join(", ") {
        none if none.is_empty() => {
            Err("no key is set; `export OPENAI_API_KEY=…` or the like. Local servers need none".into())
        }
        names => Ok(names),
    }
}

async fn examine(app: &App) -> Vec<CheckResult> {
    let mut checks = vec![check_result("settings", true, Ok("read".into()))];
    let chosen = app.settings.sandbox_runtime;
    let mut sandboxes = vec![
        ("bubblewrap", "for sandboxes with no image", SandboxKind::NoImage, chosen),
        ("images", "for sandboxes with an image", SandboxKind::Image, chosen),
    ];
    // Pods refuse `build`. Every other runtime needs Docker for it.
    if !matches!(chosen, SandboxRuntime::Kubernetes) {
        sandboxes.push(("docker", "for building Dockerfiles", SandboxKind::Image, SandboxRuntime::Docker));
    }
    for (name, purpose, kind, runtime) in sandboxes {
        let settings = RuntimeSettings { runtime, ..app.settings.runtime() };
        let checked = Sandboxes::new("", app.embedded_policy(), settings).check(kind).await;
        let checked = checked.map(|found| format!("{purpose}: {found}")).map_err(|why| format!("{purpose}: {why}"));
        checks.push(check_result(name, false, checked));
    }
    checks.push(check_result("providers", false, providers(app)));

    if app.has_cluster() {
        let call = async { app.client().await?.json::<Vec<WorkerStatus>>(ApiCall::get(&["workers"])).await };
        let workers = call.await.map_err(|failure| failure.message).and_then(|workers| match workers.len() {
            0 => Err("it has no live worker; start one with `evalq worker`".into()),
            count => Ok(display::counted(count as u64, "live worker")),
        });
        checks.push(check_result("coordinator", true, workers));
    }
    match app.objects() {
        Ok(None) => {}
        Ok(Some(store)) => checks.push(reach("object store", objects::probe(&*store)).await),
        Err(failure) => checks.push(check_result("object store", true, Err(failure.message))),
    }
    let settings = &app.settings;
    if [&settings.database_url, &settings.amqp_url, &settings.redis_url].iter().any(|url| url.is_some()) {
        match Addresses::of(app).and_then(|urls| Ok((urls.database, urls.queue("doctor")?, urls.counters("doctor")?))) {
            Err(failure) => checks.push(check_result("cluster", true, Err(failure.message))),
            Ok((database, queue, counters)) => {
                let reached = tokio::join!(
                    reach("postgres", Store::ping(database)),
                    reach("rabbitmq", queue.ping()),
                    reach("redis", counters.ping())
                );
                checks.extend(<[CheckResult; 3]>::from(reached));
            }
        }
    }
    checks
}
