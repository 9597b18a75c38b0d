//! Brings a database up to this binary's schema. A released migration is never edited; a change is a new one.

use sqlx::{AssertSqlSafe, Executor};

use super::sql::{Columns, answered};
use super::{Result, Store, StoreError};

const MIGRATIONS: [&str; 2] =
    [include_str!("../../migrations/0001_initial.sql"), include_str!("../../migrations/0002_clocks.sql")];

impl Store {
    /// Returns the deployment's id.
    pub(super) async fn migrate(&self) -> Result<String> {
        // A database that is up to date opens without a write lock.
        let current = "SELECT id, (SELECT max(version) FROM migrations) FROM deployment";
        if let Ok(row) = self.query(current).fetch_one(&self.writer).await
            && row.number(1)? == MIGRATIONS.len() as i64
        {
            return row.text(0);
        }

        let mut transaction = self.begin("migrate").await?;
        answered(transaction.execute(self.dialect.exclude_others)).await?;
        answered(transaction.execute("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)")).await?;
        let applied = self
            .query("SELECT coalesce(max(version), 0) FROM migrations")
            .fetch_one(&mut *transaction)
            .await?
            .number(0)?;
        if applied > MIGRATIONS.len() as i64 {
            return Err(StoreError::Failed(format!(
                "this evalq is older than its database, whose schema is version {applied}, not {}; upgrade evalq",
                MIGRATIONS.len()
            )));
        }
        for (version, text) in (1_i64..).zip(MIGRATIONS).skip(applied as usize) {
            answered(transaction.execute(AssertSqlSafe(text.replace("BYTEA", self.dialect.blob)))).await?;
            self.query("INSERT INTO migrations VALUES ($1)").bind(version).execute(&mut *transaction).await?;
        }
        if applied == 0 {
            let id = hex::encode(rand::random::<[u8; 6]>());
            self.query("INSERT INTO deployment (id) VALUES ($1)").bind(id).execute(&mut *transaction).await?;
        }
        let id = self.query("SELECT id FROM deployment").fetch_one(&mut *transaction).await?.text(0)?;
        answered(transaction.commit()).await?;
        Ok(id)
    }
}
