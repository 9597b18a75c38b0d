//! `pause`, `cancel`, `resume`, `retry`, `priority` and `delete`.

use std::time::Duration;

use axum::http::Method;
use evalq_coordinator::{BudgetChange, Caller};
use evalq_core::report::RunStatus;
use evalq_core::trial::RunState;
use evalq_evalfile::spec::Places;
use serde_json::json;

use super::run::{report_runs, run_embedded_and_report};
use super::validate::check_this_machine;
use crate::app::App;
use crate::cli::Capacity;
use crate::client::ApiCall;
use crate::display::{self, summary};
use crate::exit::Outcome;

/// `action` is the name of the route.
pub async fn stop(app: &App, run: &str, action: &str) -> Outcome {
    summary::print(app.json, &[app.client().await?.json(ApiCall::post(&["runs", run, action])).await?])
}

pub async fn priority(app: &App, run: &str, priority: i32) -> Outcome {
    let path = ["runs", run, "priority"];
    let call = ApiCall::post(&path).query([("priority", priority)]);
    summary::print(app.json, &[app.client().await?.json(call).await?])
}

/// On a cluster the workers go on with the run. With none, this process does.
pub async fn continue_run(
    app: &App,
    run: &str,
    action: &str,
    budget: Option<BudgetChange>,
    capacity: Capacity,
) -> Outcome {
    let path = ["runs", run, action];
    let call = ApiCall::post(&path).query(budget.unwrap_or_default());
    if app.has_cluster() {
        return summary::print(app.json, &[app.client().await?.json(call).await?]);
    }
    let engine = app.embedded_if_present().await?;
    let (client, row) = (engine.client(), engine.coordinator.find_for(&Caller::Operator, run).await?);
    let has_unscored = action == "retry" && client.status(&row.id.0).await?.scores.values().any(|it| it.unscored > 0);
    if row.state != RunState::Cancelled && (row.trials.completed < row.trials.total || has_unscored) {
        check_this_machine(app, &engine.coordinator.store().plan(&row.id).await?, &Places::default()).await?;
    }
    let mut run: RunStatus = client.json(call).await?;
    for round in 0.. {
        if run.state != RunState::Running {
            break;
        }
        if let Some(ownership) = engine.take_over(&run.id).await? {
            return run_embedded_and_report(app, &engine, vec![ownership], capacity).await;
        }
        if round == 1 {
            display::inform("Another process is working on this run. Waiting for it.");
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        run = client.status(&run.id.0).await?;
    }
    report_runs(app, &[run])
}

pub async fn delete(app: &App, run: &str) -> Outcome {
    let client = app.client().await?;
    // By its id, so that sending the request again cannot delete the next `latest`.
    let run = client.status(run).await?.id;
    drop(client.send(&ApiCall::new(Method::DELETE, &["runs", &run.0])).await?);
    app.print(&json!({"deleted": run}), |_| format!("Deleted run {run}."))
}
