//! A database of a test's own, of either kind, and the steps that the store's tests share.

use std::process::Command;

use evalq_backends::store::{self, Change, LogPiece, NewRun, RunHeader, RunRow, Store, Write};
use evalq_core::plan::Plan;
use evalq_core::sample::{Input, Sample, StoredSample, Target};
use evalq_core::trial::{EndedBy, Lease, Outcome, RunId, Score};
use reqwest::Url;
use rusqlite::OptionalExtension;
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tempfile::TempDir;

use crate::{service_url, unique_name};

/// Text that a database or a query might trip over.
pub const AWKWARD: &str = "a\0b '\"\\ {now} {rows} $1 \u{1F980}";

pub struct Database {
    pub store: Store,
    place: Place,
}

pub enum Place {
    /// A schema, which is much quicker to make than a database.
    Postgres(String),
    Sqlite(TempDir),
}

pub async fn postgres() -> Database {
    Place::postgres().opened().await
}

pub async fn sqlite() -> Database {
    Place::sqlite().opened().await
}

fn psql(statement: &str) -> bool {
    let arguments = ["--no-psqlrc", "--command", statement, &service_url("DATABASE_URL")];
    Command::new("psql").args(arguments).output().is_ok_and(|output| output.status.success())
}

impl Place {
    pub fn postgres() -> Self {
        let schema = unique_name();
        assert!(psql(&format!("CREATE SCHEMA {schema}")), "could not create a schema");
        Self::Postgres(schema)
    }

    pub fn sqlite() -> Self {
        Self::Sqlite(TempDir::new().unwrap())
    }

    fn address(&self) -> String {
        match self {
            Self::Postgres(schema) => {
                let mut url = Url::parse(&service_url("DATABASE_URL")).unwrap();
                url.query_pairs_mut().append_pair("options[search_path]", schema);
                url.into()
            }
            Self::Sqlite(folder) => folder.path().join("evalq.db").display().to_string(),
        }
    }

    pub async fn open(&self) -> store::Result<Store> {
        match self {
            Self::Postgres(_) => Store::postgres(&self.address(), 4).await,
            Self::Sqlite(_) => Store::sqlite(self.address().as_ref()).await,
        }
    }

    async fn opened(self) -> Database {
        Database { store: self.open().await.unwrap(), place: self }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Self::Postgres(schema) = self {
            psql(&format!("SET lock_timeout = '10s'; DROP SCHEMA {schema} CASCADE"));
        }
    }
}

pub fn sample(n: i64) -> Sample {
    let (input, target) = (Input::Text(AWKWARD.into()), Target::One(n.to_string()));
    let (id, group) = (format!("{AWKWARD}{n}"), Some(AWKWARD.into()));
    Sample {
        id,
        input,
        later_inputs: Vec::new(),
        target,
        row: json!({AWKWARD: n}),
        choices: Vec::new(),
        group,
        cluster: None,
    }
}

pub fn scored(value: f64) -> Change {
    let scores = [("right".into(), Score::of(value))].into();
    Change::Finish(Outcome { output: AWKWARD.into(), ended_by: Some(EndedBy::Submit), scores, ..Outcome::default() })
}

pub fn errored() -> Change {
    Change::Finish(Outcome { error: Some(AWKWARD.into()), ..Outcome::default() })
}

impl Database {
    /// As another process would.
    pub async fn open_again(&self) -> store::Result<Store> {
        self.place.open().await
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.place.address()).await.unwrap()
    }

    /// Behind the store's back. Gives the first number that the statement returns.
    pub async fn sql(&self, statement: &str) -> Option<i64> {
        if let Place::Sqlite(_) = self.place {
            let (connection, statement) =
                (rusqlite::Connection::open(self.place.address()).unwrap(), statement.to_owned());
            let read = move || connection.query_row(&statement, [], |row| row.get(0)).optional().unwrap();
            return tokio::task::spawn_blocking(read).await.unwrap();
        }
        let rows = sqlx::query(AssertSqlSafe(statement)).fetch_all(&mut self.connect().await).await.unwrap();
        rows.first().map(|row| row.get(0))
    }

    /// Admits a run but for the last step, which would show it. Every step is made twice, as after a lost answer.
    pub async fn hidden_run(&self, samples: i64, epochs: u32) -> RunId {
        let (id, mut plan) = (RunId::random(), Plan::default());
        (plan.epochs, plan.name) = (epochs, AWKWARD.into());
        let header = RunHeader { name: AWKWARD.into(), ..RunHeader::default() };
        let stored = |n| {
            let (json, Sample { id, group, cluster, .. }) = (serde_json::to_string(&sample(n)).unwrap(), sample(n));
            (n, StoredSample { id, group, cluster, fingerprint: i64::MIN + n, json })
        };
        for _ in 0..2 {
            let run = NewRun {
                eval: "{}",
                id: &id,
                plan: &plan,
                header: &header,
                samples,
                traceparent: Some("00-trace"),
                owner: "",
                priority: 0,
            };
            self.store.begin_run(run).await.unwrap();
            self.store.add_samples(&id, &Vec::from_iter((0..samples).map(stored))).await.unwrap();
        }
        id
    }

    pub async fn run(&self, samples: i64) -> RunId {
        let run = self.hidden_run(samples, 1).await;
        assert!(self.store.open_run(&run, None).await.unwrap());
        run
    }

    pub async fn row(&self, run: &RunId) -> RunRow {
        self.store.run(run).await.unwrap().unwrap()
    }

    pub async fn claim(&self, run: &RunId, trial: i64) -> store::Claim {
        self.store.claim(&[(run, trial)]).await.unwrap().pop().expect("the trial is pending")
    }

    pub async fn accepts(&self, run: &RunId, write: store::Result<Write>) -> bool {
        !self.store.commit(&[(run, &write.unwrap())], &[]).await.unwrap().is_empty()
    }

    pub async fn changes(&self, run: &RunId, lease: Lease, change: Change) -> bool {
        self.accepts(run, Write::new(lease, &change, None, LogPiece::default())).await
    }

    pub async fn settle(&self, run: &RunId, trial: i64, change: Change) {
        assert!(self.changes(run, self.claim(run, trial).await.lease, change).await);
    }

    /// Lets every lease run out.
    pub async fn age_leases(&self) {
        self.sql("UPDATE trials SET lease_until = 0").await;
    }

    pub async fn lose_workers(&self) -> u64 {
        self.age_leases().await;
        self.store.reap().await.unwrap()
    }
}
