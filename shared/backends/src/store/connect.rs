//! Opening each kind of database.

mod tls;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Once;
use std::time::Duration;

use reqwest::Url;
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::{AnyPool, ConnectOptions, Connection, PgConnection};

use super::blobs::Places;
use super::sql::{Dialect, POSTGRES, SQLITE, with_deadline};
use super::{Result, Store, StoreError};

/// A frozen process must not keep its row locks. Every query is a look-up by key in tables whose statistics lag far
/// behind their size, so the planner is steered to indexes, and plans each time with the sizes of the moment.
const POSTGRES_SESSION: &str = "SET idle_in_transaction_session_timeout = '5s'; SET jit = off;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET plan_cache_mode = force_custom_plan";

/// `FULL` makes a stored result survive a power cut. Batches keep the cost of that small.
const SQLITE_SESSION: &str = "PRAGMA busy_timeout = 30000; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
    PRAGMA journal_size_limit = 67108864";

/// How long a connection that has nothing to do may take to answer.
const PING_TIMEOUT: Duration = Duration::from_secs(2);

impl Store {
    /// Connects and migrates.
    pub async fn postgres(url: &str, connections: u32) -> Result<Self> {
        Self::ping(url).await?;
        let pool = pool(&postgres_url(url)?, connections, POSTGRES_SESSION)?;
        Self::open(pool.clone(), pool, &POSTGRES, Places::new(None)).await
    }

    /// Reaches Postgres and changes nothing. Unlike a pool, this says why a connection failed.
    pub async fn ping(url: &str) -> Result<()> {
        let url = postgres_url(url)?;
        with_deadline(async { PgConnection::connect(&url).await?.close().await }).await
    }

    /// Opens or makes the file, and migrates. The larger chunks go in the folder `blobs` beside it.
    pub async fn sqlite(file: &Path) -> Result<Self> {
        configure_sqlite();
        // Turning WAL on ignores the busy timeout, so two first commands in one folder would collide.
        let lock = File::create(file.with_extension("lock"))?;
        let _lock =
            tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await.map_err(std::io::Error::from)??;
        if !file.exists() {
            // SQLite would let everybody read it. Its other files get the same mode.
            File::options().write(true).create_new(true).mode(0o600).open(file)?;
        }
        // Not through sqlx's own options, whose URL leaves a `%` in the path as it is and then decodes it.
        let url = Url::from_file_path(file.canonicalize()?).map_err(|()| StoreError::Failed("a bad path".into()))?;
        let url = format!("sqlite://{}", url.path());
        let (reader, writer) = (pool(&url, 3, SQLITE_SESSION)?, pool(&url, 1, SQLITE_SESSION)?);
        sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&writer).await?;
        Self::open(reader, writer, &SQLITE, Places::new(Some(file.canonicalize()?.with_file_name("blobs")))).await
    }

    async fn open(reader: AnyPool, writer: AnyPool, dialect: &'static Dialect, places: Places) -> Result<Self> {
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

/// By default SQLite counts its memory under one lock, for which a connection's thread and its reader then contend.
#[expect(unsafe_code, reason = "sqlx does not offer this setting")]
fn configure_sqlite() {
    static ONCE: Once = Once::new();
    // SAFETY: this option takes one `int`, and every connection is opened after this call has returned.
    ONCE.call_once(|| unsafe {
        libsqlite3_sys::sqlite3_config(libsqlite3_sys::SQLITE_CONFIG_MEMSTATUS, 0);
    });
}

fn postgres_url(url: &str) -> Result<String> {
    if !["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)) {
        return Err(StoreError::Failed("the database URL must start with postgres://".into()));
    }
    tls::as_libpq_reads(url, |name| std::env::var(name).ok())
}

fn pool(url: &str, connections: u32, session: &'static str) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let options = AnyConnectOptions::from_str(url)?.disable_statement_logging();
    Ok(AnyPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(Duration::from_secs(10))
        .after_connect(move |connection, _| {
            Box::pin(async move { sqlx::Executor::execute(connection, session).await.map(drop) })
        })
        // A connection may fall silent for good. sqlx would wait on it for ever, and keep its place in the pool.
        .test_before_acquire(false)
        .before_acquire(|connection, _| Box::pin(check_connection(connection.ping())))
        .after_release(|connection, _| Box::pin(check_connection(connection.flush())))
        .connect_lazy_with(options))
}

/// An error has the pool drop the connection without a clean close.
async fn check_connection(exchange: impl Future<Output = sqlx::Result<()>>) -> sqlx::Result<bool> {
    tokio::time::timeout(PING_TIMEOUT, exchange).await.map_err(std::io::Error::from)??;
    Ok(true)
}
