//! Removes the chunks to which nothing refers, and then their objects.
//!
//! Whatever drops a reference lists the chunk as loose in the same transaction. So the cost follows what was dropped
//! and not what is stored, and a crash at any point loses track of nothing.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use super::get::place_in;
use super::places::Place;
use super::put::REQUESTS_AT_ONCE;
use crate::store::sql::{Statement, Transaction};
use crate::store::{Result, Store, StoreError};

/// Of chunks or objects, in one transaction.
const STRIDE: i64 = 128;

impl Store {
    /// Any number of processes may call it at once. It does not wait for an outage to end.
    pub async fn collect_chunks(&self) -> Result<()> {
        loop {
            match self.collect_some_chunks().await {
                Ok(false) => break,
                // With that error, a writer has just taken one of them up again.
                Ok(true) | Err(StoreError::BrokenReference(_)) => {}
                Err(error) => return Err(error),
            }
        }
        for place in [Place::Folder, Place::Url] {
            while self.places.objects(place).is_ok() && self.collect_some_objects(place).await? {}
        }
        Ok(())
    }

    /// Says whether any were due.
    async fn collect_some_chunks(&self) -> Result<bool> {
        let find = self.query("SELECT id, hash FROM loose_chunks WHERE due <= (SELECT {now}) ORDER BY due LIMIT $1");
        let due = find.bind(STRIDE).fetch_all(&self.reader).await?;
        let due = due.iter().map(|row| Ok((row.number(0)?, row.text(1)?))).collect::<Result<Vec<_>>>()?;
        if due.is_empty() {
            return Ok(false);
        }
        let mut transaction = self.begin("collect").await?;
        let take = "WITH v (v_id) AS ({rows}) DELETE FROM loose_chunks WHERE id IN (SELECT v_id FROM v)";
        self.batch(take, &due, |statement, (id, _)| statement.bind(id)).execute(&mut transaction).await?;
        let delete = "WITH v (v_hash) AS ({rows}) DELETE FROM chunks WHERE hash IN (SELECT v_hash FROM v)
                          AND (SELECT child FROM chunk_links WHERE child = chunks.hash LIMIT 1) IS NULL
                          AND (SELECT root FROM blobs WHERE root = chunks.hash LIMIT 1) IS NULL
                      RETURNING hash, place, object";
        let (mut lists, mut objects) = (Vec::new(), Vec::new());
        for row in
            self.batch(delete, &due, |statement, (_, hash)| statement.bind(hash)).fetch_all(&mut transaction).await?
        {
            match place_in(&row, 1)? {
                Place::Links => lists.push(row.text(0)?),
                Place::Database => {}
                place => objects.push((row.text(2)?, place)),
            }
        }
        let unlink = "WITH v (v_hash) AS ({rows})
                      DELETE FROM chunk_links WHERE parent IN (SELECT v_hash FROM v) RETURNING child";
        let children = self.batch(unlink, &lists, |statement, hash| statement.bind(hash)).fetch_all(&mut transaction);
        let children = children.await?.iter().map(|row| row.text(0)).collect::<Result<Vec<_>>>()?;
        self.loosen_chunks(&mut transaction, &children, Duration::ZERO).await?;
        self.loosen_objects(&mut transaction, &objects, None).await?;
        transaction.commit().await.map(|()| true)
    }

    /// Says whether any were due.
    async fn collect_some_objects(&self, place: Place) -> Result<bool> {
        let condemn = self.query(
            "UPDATE loose_objects SET condemned = 1
             WHERE object IN (SELECT object FROM loose_objects WHERE place = $1 AND due <= (SELECT {now}) LIMIT $2)
             RETURNING object",
        );
        self.delete_objects(condemn.bind(place.as_ref()).bind(STRIDE), place).await
    }

    /// Deletes an upload now, unless a chunk has taken it.
    pub(super) async fn discard_object(&self, object: &str, place: Place) -> Result<bool> {
        let condemn = self.query("UPDATE loose_objects SET condemned = 1 WHERE object = $1 RETURNING object");
        self.delete_objects(condemn.bind(object), place).await
    }

    /// Deletes those that `condemn` returns, and says whether there were any.
    async fn delete_objects(&self, condemn: Statement, place: Place) -> Result<bool> {
        let rows = condemn.fetch_all(&self.writer).await?;
        let names = rows.iter().map(|row| row.text(0)).collect::<Result<Vec<_>>>()?;
        if names.is_empty() {
            return Ok(false);
        } else if place == Place::Url {
            self.confirm_objects().await?;
        }
        let objects = self.places.objects(place)?;
        let deletions = Vec::from_iter(names.iter().map(|name| objects.delete(name)));
        stream::iter(deletions).buffer_unordered(REQUESTS_AT_ONCE).try_collect::<()>().await?;
        let forget = "WITH v (v_object) AS ({rows}) DELETE FROM loose_objects WHERE object IN (SELECT v_object FROM v)";
        self.batch(forget, &names, |statement, name| statement.bind(name)).execute(&self.writer).await?;
        Ok(true)
    }

    /// Has collection look at these after `grace`.
    pub(super) async fn loosen_chunks(
        &self,
        transaction: &mut Transaction,
        hashes: &[String],
        grace: Duration,
    ) -> Result<()> {
        let insert = "WITH v (v_id, v_hash, v_grace) AS ({rows})
                      INSERT INTO loose_chunks SELECT v_id, v_hash, {now} + v_grace FROM v";
        let listed = self.batch(insert, hashes, |statement, hash| {
            statement.bind(rand::random::<i64>()).bind(hash).bind(grace.as_millis() as i64)
        });
        listed.execute(&mut *transaction).await.map(drop)
    }

    /// Has collection delete these, unless a chunk takes them within `grace`. With none, no chunk may.
    pub(super) async fn loosen_objects(
        &self,
        transaction: &mut Transaction,
        objects: &[(String, Place)],
        grace: Option<Duration>,
    ) -> Result<()> {
        let insert = "WITH v (v_object, v_place, v_grace, v_condemned) AS ({rows})
                      INSERT INTO loose_objects SELECT v_object, v_place, {now} + v_grace, v_condemned FROM v
                      WHERE true ON CONFLICT DO NOTHING";
        let listed = self.batch(insert, objects, |statement, (object, place)| {
            let statement = statement.bind(object).bind(place.as_ref());
            statement.bind(grace.unwrap_or_default().as_millis() as i64).bind(i64::from(grace.is_none()))
        });
        listed.execute(&mut *transaction).await.map(drop)
    }
}
