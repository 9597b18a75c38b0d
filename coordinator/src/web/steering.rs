//! The buttons that pause, resume and cancel a run, which are all that a browser may change.

use axum::Extension;
use axum::extract::State;
use axum::response::Redirect;
use evalq_backends::store::RunRow;
use evalq_core::trial::RunState;
use maud::{Markup, html};
use serde::Deserialize;
use subtle::ConstantTimeEq;

use super::{ErrorPage, PageQuery, words};
use crate::error::Error;
use crate::people::Caller;
use crate::{BudgetChange, Coordinator};

/// No page has a `-` in its name, so a post to this is not taken for signing in.
pub const STEERING_PATH: &str = "/steer-run";

/// Follows from the caller's token, and is only on our own pages. So a form that has it was not made by another site.
#[derive(Clone)]
pub struct FormKey(pub String);

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Pause,
    Resume,
    Cancel,
}

#[derive(Deserialize)]
pub struct Query {
    run: String,
    action: Action,
}

pub fn buttons(run: &RunRow, caller: &Caller, FormKey(key): &FormKey) -> Markup {
    let button = |action: &str, label: &str| {
        html! {
            form method="post" action={ "." (STEERING_PATH) "?run=" (run.id) "&action=" (action) } {
                button.danger[action == "cancel"] name="key" value=(key) { (label) }
            }
        }
    };
    html! {
        #steering.actions data-live {
            @if caller.must_own(run).is_ok() && matches!(run.state, RunState::Running | RunState::Paused) {
                @if run.state == RunState::Running { (button("pause", "Pause")) } @else { (button("resume", "Resume")) }
                details #cancelling { summary.button { "Cancel…" } (button("cancel", "End it for good")) }
            }
        }
    }
}

pub async fn steer(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Extension(FormKey(key)): Extension<FormKey>,
    query: PageQuery<Query>,
    form: String,
) -> Result<Redirect, ErrorPage> {
    if !bool::from(form.as_bytes().ct_eq(format!("key={key}").as_bytes())) {
        return Err(Error::Forbidden("that request did not come from one of evalq's pages".into()).into());
    }
    let Query { run, action } = query?.0;
    let run = coordinator.find(&run).await?;
    caller.must_own(&run)?;
    match action {
        Action::Pause => coordinator.pause(&run).await?,
        Action::Resume => coordinator.resume(&run, BudgetChange::default()).await?,
        Action::Cancel => coordinator.store.cancel(&run.id).await?,
    }
    Ok(Redirect::to(&words::run_address(&run.id)))
}
