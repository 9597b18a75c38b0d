//! evalq's coordinator: it admits runs, keeps the queue filled, frees the trials of dead workers, and reports.
//!
//! It keeps nothing that the database does not, so any number may run and any may die.

mod admission;
pub mod api;
mod dispatcher;
mod error;
pub mod export;
mod extract;
mod files;
mod follow;
mod fork;
mod grid;
mod ownership;
mod pairing;
mod people;
pub mod reports;
mod rescore;
mod status;
mod steering;
mod summary;
#[cfg(test)]
mod tests;
mod upkeep;
mod waiting;
mod web;

use std::sync::Arc;

use evalq_backends::store::Store;
use evalq_core::policy::Policy;
use evalq_core::providers::{Catalogue, Price};
use evalq_evalfile::spec::Extensions;
use indexmap::IndexMap;
use tokio::sync::{Notify, Semaphore};

pub use self::admission::check_locally;
pub use self::error::{Error, ErrorBody};
pub use self::fork::ForkDraft;
pub use self::ownership::{Owners, Ownership};
pub use self::people::{Caller, Submitter};
pub use self::steering::BudgetChange;

/// Checking an upload takes a thread and some memory, so only so many are checked at once.
const UPLOADS_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Coordinator {
    store: Store,
    rules: Arc<Rules>,
    /// `None` in a cluster.
    owners: Option<Owners>,
    /// Tells the dispatcher that there is new work, sooner than it would look.
    new_work: Arc<Notify>,
    uploads: Arc<Semaphore>,
}

/// The operator's settings that submissions are held to.
pub struct Rules {
    pub catalogue: Catalogue,
    pub prices: IndexMap<String, Price>,
    pub policy: Policy,
    pub extensions: Extensions,
    /// How long after a run ends its trials' files are kept.
    pub keep_files: std::time::Duration,
}

impl Coordinator {
    /// With `owners` it is the embedded engine's, and without them a cluster's.
    pub fn new(store: Store, rules: Rules, owners: Option<Owners>) -> Self {
        Self {
            store,
            rules: Arc::new(rules),
            owners,
            new_work: Arc::default(),
            uploads: Arc::new(Semaphore::new(UPLOADS_AT_ONCE)),
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }
}
