//! Charges what this worker spends to the tokens that own the runs, and pauses the runs of one that is at its limit.
//!
//! It keeps one total for each owner, whatever their runs, and writes only after a model call has added to it.
//!
//! The total is apart from the runs' own spend, so it outlives deleted runs and takes no lock that results need.

use std::collections::HashMap;
use std::time::Duration;

use evalq_backends::store::{self, Store, TokenRow, with_retry};
use evalq_core::transcript::Usage;
use parking_lot::Mutex;
use tokio::time::sleep;

/// How long spend may go uncharged, which is most of the time by which a limit can be passed.
const DELAY: Duration = Duration::from_millis(250);

pub struct Billing {
    store: Store,
    worker: String,
    accounts: Mutex<HashMap<String, Account>>,
}

#[derive(Default)]
struct Account {
    spent: Usage,
    charged_tokens: u64,
    /// As of the last look at the token. False until there has been one.
    has_no_cost_limit: bool,
}

impl Billing {
    pub fn new(store: Store) -> Self {
        Self { store, worker: hex::encode(rand::random::<[u8; 8]>()), accounts: Mutex::default() }
    }

    /// The operator, whose name is empty, has no account.
    pub fn add(&self, owner: &str, usage: Usage) {
        if !owner.is_empty() {
            self.accounts.lock().entry(owner.into()).or_default().spent += usage;
        }
    }

    /// A limit that is new is learnt with the next charge, and one that was lifted at once.
    pub async fn limits_cost(&self, owner: &str) -> store::Result<bool> {
        if owner.is_empty() || self.accounts.lock().get(owner).is_some_and(|account| account.has_no_cost_limit) {
            return Ok(false);
        }
        Ok(self.look_up(owner).await?.is_some_and(|token| token.limit.cost.is_some()))
    }

    async fn look_up(&self, owner: &str) -> store::Result<Option<TokenRow>> {
        let token = with_retry(|| self.store.token(owner)).await?;
        let has_no_cost_limit = token.as_ref().is_none_or(|token| token.limit.cost.is_none());
        self.accounts.lock().entry(owner.into()).or_default().has_no_cost_limit = has_no_cost_limit;
        Ok(token)
    }

    /// Never returns.
    pub async fn run(&self) {
        loop {
            sleep(DELAY).await;
            self.flush().await;
        }
    }

    pub async fn flush(&self) {
        let due: Vec<_> = {
            let accounts = self.accounts.lock();
            let due = accounts.iter().filter(|(_, account)| account.spent.tokens() > account.charged_tokens);
            due.map(|(owner, account)| (owner.clone(), account.spent)).collect()
        };
        for (owner, total) in due {
            match self.charge(&owner, total).await {
                Ok(()) => self.accounts.lock().entry(owner).or_default().charged_tokens = total.tokens(),
                Err(error) => tracing::error!("cannot charge `{owner}`: {error}"),
            }
        }
    }

    async fn charge(&self, owner: &str, total: Usage) -> store::Result<()> {
        with_retry(|| self.store.charge(owner, &self.worker, &total)).await?;
        let Some(token) = self.look_up(owner).await? else { return Ok(()) };
        with_retry(|| self.store.enforce_spending_limit(&token)).await
    }
}
