//! Pausing, resuming, cancelling, retrying, ranking and deleting runs. Each is one change in the database, which
//! workers follow.

use evalq_backends::store::RunRow;
use evalq_core::plan::Budget;
use evalq_core::trial::RunState;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::Coordinator;
use crate::admission::unpriced;
use crate::error::{Error, Result};
use crate::people::check_prices;

/// A new budget for the whole run, counting what is already spent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BudgetChange {
    pub tokens: Option<u64>,
    pub cost: Option<f64>,
    /// Tokens or cost, whichever the run's one budget is in.
    pub amount: Option<f64>,
}

impl BudgetChange {
    pub(crate) fn applied_to(self, old: Budget) -> Result<Budget> {
        if [self.cost, self.amount].into_iter().flatten().any(|number| !number.is_finite() || number <= 0.0)
            || self.tokens == Some(0)
        {
            return Err(Error::invalid("a budget must be a positive number"));
        }
        let budget = Budget { tokens: self.tokens.or(old.tokens), cost: self.cost.or(old.cost) };
        match (self.amount, old.tokens, old.cost) {
            (None, ..) => Ok(budget),
            (Some(amount), Some(_), None) => Ok(Budget { tokens: Some(amount as u64), ..budget }),
            (Some(amount), None, Some(_)) => Ok(Budget { cost: Some(amount), ..budget }),
            (Some(_), ..) => Err(Error::invalid("say which budget that is: `tokens=N` or `cost=N`")),
        }
    }
}

impl Coordinator {
    /// Its owner's limit holds, whoever asks.
    async fn check_may_go_on(&self, run: &RunRow) -> Result<()> {
        if run.state == RunState::Cancelled {
            return Err(Error::Conflict(format!("run {} was cancelled, and cannot go on", run.id)));
        }
        match self.token_with_credit(&run.owner).await? {
            Some(token) => check_prices(&token, &self.store.plan(&run.id).await?),
            None => Ok(()),
        }
    }

    pub async fn pause(&self, run: &RunRow) -> Result<()> {
        Ok(self.store.pause(&run.id, "it was paused on request").await?)
    }

    pub async fn resume(&self, run: &RunRow, change: BudgetChange) -> Result<()> {
        self.check_may_go_on(run).await?;
        let budget = change.applied_to(run.budget)?;
        if budget.cost.is_some() {
            let plan = self.store.plan(&run.id).await?;
            if let Some(model) = plan.models().into_iter().find(|model| !plan.prices.contains_key(*model)) {
                return Err(Error::invalid(unpriced(model)));
            }
        }
        self.store.resume(&run.id, &budget).await?;
        self.new_work.notify_one();
        Ok(())
    }

    pub async fn retry(&self, run: &RunRow) -> Result<()> {
        self.check_may_go_on(run).await?;
        self.store.retry(&run.id).await?;
        self.new_work.notify_one();
        Ok(())
    }

    pub async fn set_priority(&self, run: &RunRow, priority: i32) -> Result<()> {
        self.store.set_priority(&run.id, priority.into()).await?;
        self.new_work.notify_one();
        Ok(())
    }

    pub async fn delete(&self, run: &RunRow) -> Result<()> {
        if self.is_abandoned(run) {
            self.store.cancel(&run.id).await?;
        }
        if !self.store.delete_run(&run.id).await? {
            return Err(Error::Conflict(format!("run {} is running; cancel it first", run.id)));
        }
        // Upkeep removes what this leaves. The embedded engine has none until its next run, so it waits.
        let store = self.store.clone();
        let collecting = tokio::spawn(async move { store.collect_chunks().await });
        if self.owners.is_some()
            && let Ok(Err(error)) = collecting.await
        {
            tracing::warn!("the run's files are not removed yet: {error}");
        }
        Ok(())
    }
}
