//! Where statements run. Every exchange with the database has a deadline here.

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
                Self::Postgres(pool) => Transaction::Postgres(pool.begin().await?.into()),
                Self::Sqlite(pool) => {
                    let connection = pool.acquire().await?;
                    connection.run(Statement::script("BEGIN IMMEDIATE")).await?;
                    Transaction::Sqlite(connection)
                }
            })
        };
        with_deadline(begin).boxed()
    }
}

impl Executor for &Pool {
    fn run<'a>(self, statement: Statement) -> BoxFuture<'a, Result<Response>>
    where
        Self: 'a,
    {
        let run = async move {
            match self {
                Pool::Postgres(pool) => postgres::run(pool, statement).await,
                Pool::Sqlite(pool) => pool.acquire().await?.run(statement).await,
            }
        };
        with_deadline(run).boxed()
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
                Transaction::Postgres(transaction) => postgres::run(&mut ***transaction, statement).await,
                Transaction::Sqlite(connection) => connection.run(statement).await,
            }
        };
        with_deadline(run).boxed()
    }
}
