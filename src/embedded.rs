//! The embedded engine: the cluster's own coordinator and worker in this process, over a SQLite file.
//! It prints nothing and catches no signals.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use evalq_backends::objects::Objects;
use evalq_backends::services::Services;
use evalq_backends::store::{Store, with_retry};
use evalq_coordinator::{Coordinator, Owners, Ownership, Rules, api};
use evalq_core::report::RunStatus;
use evalq_core::trial::RunId;
use evalq_evalfile::settings::DATABASE_FILE;
use evalq_worker::{Worker, WorkerOptions};
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::exit::Failure;

pub struct Embedded {
    pub coordinator: Coordinator,
    owners: Owners,
    scratch: Option<Arc<TempDir>>,
    routes: OnceLock<axum::Router>,
}

impl Embedded {
    /// Makes the data folder if there is none.
    pub async fn open(folder: &Path, objects: Option<Arc<dyn Objects>>, rules: Rules) -> Result<Self, Failure> {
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
        Self::open_in(folder, objects, rules).await
    }

    pub fn is_present(folder: &Path) -> bool {
        folder.join(DATABASE_FILE).exists()
    }

    /// For reading. Where nothing was ever run there are no runs, and no folder is left behind.
    pub async fn open_if_present(
        folder: &Path,
        objects: Option<Arc<dyn Objects>>,
        rules: Rules,
    ) -> Result<Self, Failure> {
        if Self::is_present(folder) {
            return Self::open(folder, objects, rules).await;
        }
        let scratch = Arc::new(TempDir::with_prefix("evalq-")?);
        Ok(Self { scratch: Some(scratch.clone()), ..Self::open_in(scratch.path(), objects, rules).await? })
    }

    async fn open_in(folder: &Path, objects: Option<Arc<dyn Objects>>, rules: Rules) -> Result<Self, Failure> {
        let file = folder.join(DATABASE_FILE);
        let store =
            Store::sqlite(&file).await.map_err(|error| Failure::service(format!("{}: {error}", file.display())))?;
        let owners = Owners::in_folder(folder.join("locks"));
        let coordinator = Coordinator::new(store.with_objects(objects), rules, Some(owners.clone()));
        Ok(Self { coordinator, owners, scratch: None, routes: OnceLock::new() })
    }

    pub fn client(&self) -> Client {
        let routes = self.routes.get_or_init(|| api::unguarded(self.coordinator.clone()));
        Client::in_process(routes.clone(), self.scratch.clone())
    }

    /// An id for a run that this process is about to admit.
    pub fn own_new_run(&self) -> Result<Ownership, Failure> {
        self.owners.take(&RunId::random())?.ok_or_else(|| Failure::service("a new run's lock is already taken"))
    }

    /// Takes over a run, unless another process has it.
    pub async fn take_over(&self, run: &RunId) -> Result<Option<Ownership>, Failure> {
        let ownership = self.owners.take(run)?;
        if ownership.is_some() {
            with_retry(|| self.coordinator.store().release_all(run)).await?;
        }
        Ok(ownership)
    }

    /// Starts to work on the runs, in the background.
    pub fn start(&self, owned: Vec<Ownership>, options: WorkerOptions) -> Work<'_> {
        let runs: Vec<_> = owned.iter().map(|ownership| ownership.run.clone()).collect();
        let services = Services::embedded(self.coordinator.store().clone(), runs.clone());
        let (mut tasks, stop) = (JoinSet::new(), CancellationToken::new());
        tasks.spawn(self.coordinator.clone().upkeep(services.clone(), stop.clone()));
        tasks.spawn(Worker::new(services, options).run(stop.clone()));
        Work { engine: self, runs, owned, tasks, stop }
    }
}

/// The engine while it executes some runs. Dropping it is like killing the process: `resume` goes on from the checkpoints.
pub struct Work<'a> {
    engine: &'a Embedded,
    pub runs: Vec<RunId>,
    owned: Vec<Ownership>,
    tasks: JoinSet<()>,
    stop: CancellationToken,
}

impl Work<'_> {
    /// Awaits something that depends on the engine, such as [`Client::follow`], and fails if the engine panics first.
    pub async fn supervise<T>(&mut self, waiting: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            done = waiting => Ok(done),
            Some(Err(bug)) = self.tasks.join_next() => {
                Err(Failure::service(format!("the engine stopped: {bug}. `evalq resume` goes on from here")))
            }
        }
    }

    /// Pauses the runs. The running trials are saved by the time that [`Work::finish`] returns.
    pub async fn interrupt(&self) -> Result<(), Failure> {
        self.stop.cancel();
        for run in &self.runs {
            self.engine.coordinator.store().pause(run, "it was interrupted").await?;
        }
        Ok(())
    }

    /// Stops the engine, and gives the runs as it left them. It records what it spent just before it stops.
    pub async fn finish(self) -> Result<Vec<RunStatus>, Failure> {
        self.stop.cancel();
        self.tasks.join_all().await;
        drop(self.owned);
        let client = self.engine.client();
        futures::future::try_join_all(self.runs.iter().map(|run| client.status(&run.0))).await
    }
}
