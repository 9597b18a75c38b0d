//! The driver for SQLite. Each connection has a thread, which takes a whole statement and gives back all its rows.

mod batch;
mod database;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rusqlite::ffi;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use self::database::Database;
use super::deadline::ACQUIRE_TIMEOUT;
use super::{Response, Statement};
use crate::store::{Result, StoreError};

/// A thread runs its jobs in order. It closes its connection and ends when one fails, or when the pool is gone.
type Job = Box<dyn FnOnce(&Database) -> rusqlite::Result<()> + Send>;

pub struct Pool {
    file: PathBuf,
    idle: Mutex<Vec<mpsc::UnboundedSender<Job>>>,
    permits: Arc<Semaphore>,
}

/// Each statement shares it, so that it goes back to the pool only when its thread is free.
pub struct Connection(Arc<Held>);

struct Held {
    thread: mpsc::UnboundedSender<Job>,
    in_transaction: AtomicBool,
    pool: Arc<Pool>,
    _permit: OwnedSemaphorePermit,
}

pub fn pool(file: &Path, connections: usize) -> Arc<Pool> {
    let permits = Arc::new(Semaphore::new(connections));
    Arc::new(Pool { file: file.into(), idle: Mutex::default(), permits })
}

fn stopped<E>(_: E) -> StoreError {
    StoreError::Failed("a connection's thread has stopped".into())
}

impl Pool {
    pub(super) async fn acquire(self: &Arc<Self>) -> Result<Connection> {
        let permit = timeout(ACQUIRE_TIMEOUT, self.permits.clone().acquire_owned()).await;
        let _permit = permit.map_err(|_| StoreError::TimedOut)?.map_err(stopped)?;
        let idle = self.idle.lock().pop().filter(|thread| !thread.is_closed());
        let thread = if let Some(thread) = idle { thread } else { self.connect().await? };
        Ok(Connection(Arc::new(Held { thread, in_transaction: false.into(), pool: self.clone(), _permit })))
    }

    async fn connect(&self) -> Result<mpsc::UnboundedSender<Job>> {
        let ((thread, mut jobs), (report, opened)) = (mpsc::unbounded_channel::<Job>(), oneshot::channel());
        let file = self.file.clone();
        let serve = move || match Database::open(&file) {
            Ok(database) => {
                let _ = report.send(Ok(()));
                while jobs.blocking_recv().is_some_and(|job| job(&database).is_ok()) {}
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let spawned = std::thread::Builder::new().name("sqlite".into()).spawn(serve);
        spawned.map_err(|error| StoreError::Unavailable(error.into()))?;
        opened.await.map_err(stopped)??;
        Ok(thread)
    }
}

impl Connection {
    pub(super) async fn run(&self, statement: Statement) -> Result<Response> {
        let (held, (report, response)) = (self.0.clone(), oneshot::channel());
        let job = move |database: &Database| {
            let response = database.run(statement);
            held.in_transaction.store(database.is_in_transaction(), Ordering::Relaxed);
            // First, so that the caller's next statement finds this connection free.
            drop(held);
            let _ = report.send(response);
            Ok(())
        };
        self.0.thread.send(Box::new(job)).map_err(stopped)?;
        Ok(response.await.map_err(stopped)??)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if *self.in_transaction.get_mut() {
            let _ = self.thread.send(Box::new(|database| database.run(Statement::script("ROLLBACK")).map(drop)));
        }
        self.pool.idle.lock().push(self.thread.clone());
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_extended_error_code().map(|code| (code & 0xff, code)) {
            Some((ffi::SQLITE_BUSY | ffi::SQLITE_LOCKED | ffi::SQLITE_FULL, _)) => Self::Unavailable(error.into()),
            // A file could not be written or could not grow, as over a quota.
            Some((
                _,
                ffi::SQLITE_IOERR_WRITE
                | ffi::SQLITE_IOERR_FSYNC
                | ffi::SQLITE_IOERR_TRUNCATE
                | ffi::SQLITE_IOERR_SHMSIZE,
            )) => Self::Unavailable(error.into()),
            Some((_, ffi::SQLITE_CONSTRAINT_UNIQUE | ffi::SQLITE_CONSTRAINT_PRIMARYKEY)) => {
                Self::Duplicate(error.into())
            }
            Some((_, ffi::SQLITE_CONSTRAINT_FOREIGNKEY)) => Self::BrokenReference(error.into()),
            _ => Self::Query(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use crate::store::Store;

    async fn store() -> (Store, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (Store::sqlite(&folder.path().join("evalq.db")).await.unwrap(), folder)
    }

    #[tokio::test]
    async fn a_transaction_that_is_given_up_at_any_point_leaves_nothing() {
        let (store, _folder) = store().await;
        let insert = || store.query("INSERT INTO workers VALUES ('a', 0, '')");
        let count = async || store.query("SELECT count(*) FROM workers").fetch_one(&store.writer).await?.number(0);
        store.begin("test").now_or_never();
        let mut transaction = store.begin("test").await.unwrap();
        insert().execute(&mut transaction).now_or_never();
        drop(transaction);
        assert_eq!(count().await.unwrap(), 0);

        let mut transaction = store.begin("test").await.unwrap();
        assert_eq!(insert().execute(&mut transaction).await.unwrap(), 1);
        transaction.commit().await.unwrap();
        assert_eq!(count().await.unwrap(), 1);
    }

    #[tokio::test]
    async fn writes_wait_for_the_disk_again_after_a_volatile_one_has_failed() {
        let (store, _folder) = store().await;
        store.query("DELETE FROM nothing").volatile().execute(&store.writer).await.unwrap_err();
        let level = store.query("PRAGMA synchronous").fetch_one(&store.writer).await.unwrap();
        assert_eq!(level.number(0).unwrap(), 2);
    }
}
