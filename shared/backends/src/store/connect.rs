//! Opening each kind of database.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use evalq_core::blocking::blocking;

use super::blobs::Places;
use super::sql::{Dialect, POSTGRES, Pool, SQLITE, Statement, postgres, sqlite};
use super::{Result, Store};

impl Store {
    /// Connects and migrates.
    pub async fn postgres(url: &str, connections: u32) -> Result<Self> {
        Self::ping(url).await?;
        let pool = Pool::Postgres(postgres::pool(url, connections)?);
        Self::open(pool.clone(), pool, &POSTGRES, Places::new(None)).await
    }

    /// Reaches Postgres and changes nothing. Unlike a pool, this says why a connection failed.
    pub async fn ping(url: &str) -> Result<()> {
        postgres::ping(url).await
    }

    /// Opens or makes the file, and migrates. The larger chunks go in the folder `blobs` beside it.
    pub async fn sqlite(file: &Path) -> Result<Self> {
        // Turning WAL on ignores the busy timeout, so two first commands in one folder would collide.
        let lock = File::create(file.with_extension("lock"))?;
        let _lock = blocking(move || lock.lock().map(|()| lock)).await?;
        if !file.exists() {
            // SQLite would let everybody read it. Its other files get the same mode.
            File::options().write(true).create_new(true).mode(0o600).open(file)?;
        }
        let file = file.canonicalize()?;
        let [reader, writer] = [3, 1].map(|connections| Pool::Sqlite(sqlite::pool(&file, connections)));
        Statement::script("PRAGMA journal_mode = WAL").execute(&writer).await?;
        Self::open(reader, writer, &SQLITE, Places::new(Some(file.with_file_name("blobs")))).await
    }

    async fn open(reader: Pool, writer: Pool, dialect: &'static Dialect, places: Places) -> Result<Self> {
        let mut store = Self {
            reader,
            writer,
            dialect,
            deployment: "".into(),
            secret: "".into(),
            lease: super::leases::DEFAULT_LEASE,
            places,
        };
        let (deployment, secret) = store.migrate().await?;
        (store.deployment, store.secret) = (deployment.into(), secret.into());
        Ok(store)
    }
}
