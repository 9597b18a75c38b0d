//! The embedded engine: the cluster's own coordinator and worker in this process, over a SQLite file.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use evalq_coordinator::{Coordinator, Owners, Ownership, api};
use evalq_shared::report::RunStatus;
use evalq_shared::services::Services;
use evalq_shared::store::{Store, patiently};
use evalq_shared::trial::RunId;
use evalq_worker::Worker;
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::app::App;
use crate::cli::Capacity;
use crate::client::Client;
use crate::display::{self, progress};
use crate::exit::Failure;
use crate::signals;

const DATABASE: &str = "evalq.db";

pub struct Embedded {
    pub coordinator: Coordinator,
    owners: Owners,
    scratch: Option<Arc<TempDir>>,
}

impl Embedded {
    /// Makes the data folder if there is none.
    pub async fn open(app: &App) -> Result<Self, Failure> {
        let folder = &app.settings.data_dir;
        let make = || {
            // Transcripts are private, and do not belong in version control.
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            fs::write(folder.join(".gitignore"), "*\n")
        };
        if !folder.is_dir() {
            make().map_err(|error| {
                Failure::bad_input(format!("cannot make the data folder {}: {error}", folder.display()))
            })?;
        }
        Self::open_in(app, folder).await
    }

    pub fn is_present(app: &App) -> bool {
        app.settings.data_dir.join(DATABASE).exists()
    }

    /// For reading. Where nothing was ever run there are no runs, and no folder is left behind.
    pub async fn open_if_present(app: &App) -> Result<Self, Failure> {
        if Self::is_present(app) {
            return Self::open(app).await;
        }
        let scratch = Arc::new(TempDir::with_prefix("evalq-")?);
        Ok(Self { scratch: Some(scratch.clone()), ..Self::open_in(app, scratch.path()).await? })
    }

    async fn open_in(app: &App, folder: &Path) -> Result<Self, Failure> {
        let file = folder.join(DATABASE);
        let store =
            Store::sqlite(&file).await.map_err(|error| Failure::service(format!("{}: {error}", file.display())))?;
        let owners = Owners::in_folder(folder.join("locks"));
        let coordinator = Coordinator::new(store, app.rules(app.embedded_policy()), Some(owners.clone()));
        Ok(Self { coordinator, owners, scratch: None })
    }

    pub fn client(&self) -> Client {
        Client::in_process(api::unguarded(self.coordinator.clone()), self.scratch.clone())
    }

    /// An id for a run that this process is about to admit.
    pub fn own_new_run(&self) -> Result<Ownership, Failure> {
        self.owners.take(&RunId::random())?.ok_or_else(|| Failure::service("a new run's lock is already taken"))
    }

    /// Takes over a run, unless another process has it.
    pub async fn take_over(&self, run: &RunId) -> Result<Option<Ownership>, Failure> {
        let ownership = self.owners.take(run)?;
        if ownership.is_some() {
            patiently(|| self.coordinator.store().release_all(run)).await?;
        }
        Ok(ownership)
    }

    /// Works on the runs until they are all at rest. Ctrl-C pauses them.
    pub async fn work(&self, app: &App, owned: Vec<Ownership>, capacity: Capacity) -> Result<Vec<RunStatus>, Failure> {
        let (client, store) = (self.client(), self.coordinator.store());
        let runs: Vec<_> = owned.iter().map(|ownership| ownership.run.clone()).collect();
        let (interrupted, stop) = (signals::stop_requested()?, CancellationToken::new());
        let services = Services::embedded(store.clone(), runs.clone());
        let mut engine = JoinSet::new();
        engine.spawn(self.coordinator.clone().upkeep(services.clone(), stop.clone()));
        engine.spawn(Worker::new(services, app.worker_options(capacity, app.embedded_policy())).run(stop.clone()));

        let followed = tokio::select! {
            followed = interrupted.run_until_cancelled(progress::follow(&client, &runs)) => followed,
            Some(Err(bug)) = engine.join_next() => {
                return Err(Failure::service(format!("the engine stopped: {bug}. `evalq resume` goes on from here")));
            }
        };
        stop.cancel();
        if followed.is_none() {
            display::note("Stopping: saving the trials in hand. Press Ctrl-C again to leave at once.");
            for run in &runs {
                store.pause(run, "it was interrupted").await?;
            }
        }
        engine.join_all().await;
        followed.transpose()?;
        // Read again, since the worker's last act is to record what it spent.
        drop(owned);
        futures::future::try_join_all(runs.iter().map(|run| client.status(&run.0))).await
    }
}
