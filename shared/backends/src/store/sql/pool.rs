//! Where statements run. Every exchange with Postgres has a deadline here.
//!
//! SQLite has none: its thread would still commit a statement that was given up on, such as a claim.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::deadline::with_deadline;
use super::{Response, Statement, postgres, sqlite};
use crate::store::Result;

pub trait Executor: Send {
    fn run<'a>(self, statement: Statement) -> BoxFuture<'a, Result<Response>>
    where
        Self: 'a;
}

#[derive(Clone)]
pub enum Pool {
    Postgres(sqlx::PgPool),
    Sqlite(Arc<sqlite::Pool>),
}

/// Dropping it rolls it back.
pub enum Transaction {
    Postgres(Box<sqlx::PgTransaction<'static>>),
    Sqlite(sqlite::Connection),
}

impl Pool {
    pub(super) fn begin(&self) -> BoxFuture<'_, Result<Transaction>> {
        let begin = async move {
            Ok(match self {
                Self::Postgres(pool) => {
                    Transaction::Postgres(with_deadline(async { Ok(pool.begin().await?) }).await?.into())
                }
                Self::Sqlite(pool) => {
                    let connection = pool.acquire().await?;
                    connection.run(Statement::script("BEGIN IMMEDIATE")).await?;
                    Transaction::Sqlite(connection)
                }
            })
        };
        begin.boxed()
    }
}

impl Executor for &Pool {
    fn run<'a>(self, statement: Statement) -> BoxFuture<'a, Result<Response>>
    where
        Self: 'a,
    {
        let run = async move {
            match self {
                Pool::Postgres(pool) => with_deadline(postgres::run(pool, statement)).await,
                Pool::Sqlite(pool) => pool.acquire().await?.run(statement).await,
            }
        };
        run.boxed()
    }
}

impl Transaction {
    pub async fn commit(self) -> Result<()> {
        match self {
            Self::Postgres(transaction) => with_deadline(async { Ok(transaction.commit().await?) }).boxed().await,
            mut sqlite => Statement::script("COMMIT").execute(&mut sqlite).await.map(drop),
        }
    }
}

impl Executor for &mut Transaction {
    fn run<'a>(self, statement: Statement) -> BoxFuture<'a, Result<Response>>
    where
        Self: 'a,
    {
        let run = async move {
            match self {
                Transaction::Postgres(transaction) => {
                    with_deadline(postgres::run(&mut ***transaction, statement)).await
                }
                Transaction::Sqlite(connection) => connection.run(statement).await,
            }
        };
        run.boxed()
    }
}
