//! Stores the chunks that the database lacks, a batch at a time.
//!
//! No chunk is locked while a blob is written. If collection removes a chunk that the writer has counted on, a foreign
//! key refuses the reference to it, and the writer starts over.
//!
//! Each upload gets a new object name, so a slow deletion cannot remove a later copy of the chunk.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use evalq_core::blocking::blocking;
use evalq_core::trial::RunId;
use futures::{StreamExt, TryStreamExt, stream};

use super::Owner;
use super::places::{Place, Places};
use super::tree::{Chunk, Content};
use crate::store::sql::Transaction;
use crate::store::{Result, Store, StoreError, with_retry};

const BATCH_BYTES: usize = 4 << 20;
const COMPRESSION_LEVEL: i32 = 1;
pub const REQUESTS_AT_ONCE: usize = 8;
/// How long collection leaves alone what a writer has yet to refer to.
const GRACE: Duration = Duration::from_secs(3600);
const MAX_TRIES: usize = 10;

/// A chunk as it is stored.
pub struct ChunkRow {
    hash: String,
    place: Place,
    /// Empty unless the bytes are outside the database.
    object: String,
    compressed: Bytes,
    children: Vec<String>,
}

impl ChunkRow {
    pub fn new(Chunk { hash, content, .. }: Chunk, places: &Places) -> io::Result<Self> {
        let (place, compressed, children) = match content {
            Content::List(children) => (Place::Links, Vec::new(), children),
            Content::Bytes(bytes) => {
                let compressed = zstd::bulk::compress(&bytes, COMPRESSION_LEVEL)?;
                (places.choose(compressed.len()), compressed, Vec::new())
            }
        };
        Ok(Self { hash, place, object: String::new(), compressed: compressed.into(), children })
    }

    fn is_object(&self) -> bool {
        matches!(self.place, Place::Folder | Place::Url)
    }
}

impl Store {
    /// Stores the trees that `chunks` gives, and returns their roots in order. Waits through any outage.
    pub(super) async fn put_trees<Chunks: Iterator<Item = io::Result<Chunk>> + Send + 'static>(
        &self,
        run: &RunId,
        owner: Owner,
        chunks: impl Fn() -> io::Result<Chunks>,
    ) -> Result<Vec<String>> {
        for _ in 0..MAX_TRIES {
            if let Some(roots) = self.try_put(run, owner, chunks()?).await? {
                return Ok(roots);
            }
        }
        Err(StoreError::Failed("a file's chunks were collected each time that it was stored".into()))
    }

    /// `None` if collection got in the way.
    async fn try_put(
        &self,
        run: &RunId,
        owner: Owner,
        mut chunks: impl Iterator<Item = io::Result<Chunk>> + Send + 'static,
    ) -> Result<Option<Vec<String>>> {
        let mut all_roots = Vec::new();
        loop {
            let _permit = self.places.batches.acquire().await;
            let (batch, rest) = blocking(move || next_batch(&mut chunks).map(|batch| (batch, chunks))).await?;
            let Some(last) = batch.last() else { return Ok(Some(all_roots)) };
            let _lock = self.places.lock_for(&last.hash).await;
            let is_last = batch.iter().map(Chunk::size).sum::<usize>() < BATCH_BYTES;
            let roots = Vec::from_iter(batch.iter().filter(|chunk| chunk.is_root).map(|chunk| chunk.hash.clone()));
            let rows = self.rows_for_new(batch).await?;
            self.upload(&rows).await?;
            match with_retry(|| self.record(run, owner, &rows, &roots)).await {
                Ok(true) => all_roots.extend(roots),
                Ok(false) | Err(StoreError::BrokenReference(_)) => return Ok(None),
                Err(error) => return Err(error),
            }
            if is_last {
                return Ok(Some(all_roots));
            }
            chunks = rest;
        }
    }

    /// In the order of their hashes, so that two writers of the same chunks cannot deadlock.
    async fn rows_for_new(&self, mut batch: Vec<Chunk>) -> Result<Vec<ChunkRow>> {
        batch.sort_unstable_by(|a, b| a.hash.cmp(&b.hash));
        batch.dedup_by(|a, b| a.hash == b.hash);
        let known = with_retry(|| self.known(&batch)).await?;
        batch.retain(|chunk| !known.contains(&chunk.hash));
        let places = self.places.clone();
        let mut rows: Vec<_> =
            blocking(move || batch.into_iter().map(|it| ChunkRow::new(it, &places)).collect::<io::Result<_>>()).await?;
        rows.iter_mut().filter(|row| row.is_object()).for_each(|row| row.object = self.new_object_name(&row.hash));
        Ok(rows)
    }

    async fn known(&self, chunks: &[Chunk]) -> Result<HashSet<String>> {
        let find = "WITH v (v_hash) AS ({rows}) SELECT hash FROM v CROSS JOIN chunks WHERE hash = v_hash";
        let rows = self.batch(find, chunks, |statement, chunk| statement.bind(&chunk.hash)).fetch_all(&self.reader);
        rows.await?.iter().map(|row| row.text(0)).collect()
    }

    /// The objects are listed first, so that a crash leaves none that the database does not know.
    async fn upload(&self, rows: &[ChunkRow]) -> Result<()> {
        let outside = Vec::from_iter(rows.iter().filter(|row| row.is_object()));
        if outside.iter().any(|row| row.place == Place::Url) {
            with_retry(|| self.confirm_objects()).await?;
        }
        with_retry(|| self.list_uploads(&outside, Some(GRACE))).await?;
        let uploads = Vec::from_iter(outside.iter().map(|row| with_retry(|| self.put_object(row))));
        stream::iter(uploads).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }

    async fn put_object(&self, row: &ChunkRow) -> Result<()> {
        Ok(self.places.objects(row.place)?.put(&row.object, row.compressed.clone()).await?)
    }

    async fn list_uploads(&self, rows: &[&ChunkRow], grace: Option<Duration>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let objects = Vec::from_iter(rows.iter().map(|row| (row.object.clone(), row.place)));
        // A lone statement that was given up on could arrive after a chunk has taken its objects.
        let mut transaction = self.begin("blob").await?;
        self.loosen_objects(&mut transaction, &objects, grace).await?;
        transaction.commit().await
    }

    /// Says false, and stores nothing, if an upload took so long that collection has given up on it.
    async fn record(&self, run: &RunId, owner: Owner, rows: &[ChunkRow], roots: &[String]) -> Result<bool> {
        if rows.is_empty() && roots.is_empty() {
            return Ok(true);
        }
        let mut transaction = self.begin("blob").await?;
        let inserted = self.insert_chunks(&mut transaction, rows).await?;

        let uploaded = Vec::from_iter(inserted.iter().copied().filter(|row| row.is_object()));
        let adopt = "WITH v (v_object) AS ({rows})
                     DELETE FROM loose_objects WHERE object IN (SELECT v_object FROM v) AND condemned = 0 RETURNING object";
        let adopted =
            self.batch(adopt, &uploaded, |statement, row| statement.bind(&row.object)).fetch_all(&mut transaction);
        if adopted.await?.len() < uploaded.len() {
            drop(transaction);
            // They may have arrived after their deletion.
            return self.list_uploads(&uploaded, None).await.map(|()| false);
        }

        let hold = "WITH v (v_run, v_owner, v_root) AS ({rows})
                    INSERT INTO blobs SELECT id, v_owner, v_root, v_root FROM v CROSS JOIN runs
                    WHERE id = v_run AND state || '' <> 'deleting' ON CONFLICT DO NOTHING RETURNING root";
        let held = self.batch(hold, roots, |statement, root| statement.bind(&run.0).bind(owner.column()).bind(root));
        let held = held.fetch_all(&mut transaction).await?.iter().map(|row| row.text(0)).collect::<Result<Vec<_>>>()?;
        let needed: HashSet<_> = inserted.iter().flat_map(|row| &row.children).chain(&held).collect();
        let loose = inserted.iter().map(|row| &row.hash).filter(|hash| !needed.contains(hash));
        let loose = Vec::from_iter(loose.cloned());
        self.loosen_chunks(&mut transaction, &loose, GRACE).await?;
        transaction.commit().await?;

        // Another process was quicker with these. If this fails, they go when their grace ends.
        let is_spare = |row: &&ChunkRow| row.is_object() && !uploaded.iter().any(|used| used.object == row.object);
        for spare in rows.iter().filter(is_spare) {
            if self.discard_object(&spare.object, spare.place).await.is_err() {
                break;
            }
        }
        Ok(true)
    }

    /// Returns those that were not there already.
    pub(super) async fn insert_chunks<'a>(
        &self,
        transaction: &mut Transaction,
        rows: &'a [ChunkRow],
    ) -> Result<Vec<&'a ChunkRow>> {
        let insert = "INSERT INTO chunks {rows} ON CONFLICT DO NOTHING RETURNING hash";
        let new = self.batch(insert, rows, |statement, row| {
            let data = if row.is_object() { &[][..] } else { &row.compressed[..] };
            statement.bind(&row.hash).bind(row.place.as_ref()).bind(&row.object).bind(data)
        });
        let new =
            new.fetch_all(&mut *transaction).await?.iter().map(|row| row.text(0)).collect::<Result<HashSet<_>>>()?;
        let inserted = Vec::from_iter(rows.iter().filter(|row| new.contains(&row.hash)));
        let mut links = Vec::new();
        for row in &inserted {
            links.extend((0_i64..).zip(&row.children).map(|(position, child)| (&row.hash, position, child)));
        }
        let link = "INSERT INTO chunk_links {rows}";
        self.batch(link, &links, |statement, (parent, position, child)| {
            statement.bind(parent).bind(position).bind(child)
        })
        .execute(&mut *transaction)
        .await?;
        Ok(inserted)
    }
}

/// Shorter than [`BATCH_BYTES`] only at the end.
fn next_batch(chunks: &mut impl Iterator<Item = io::Result<Chunk>>) -> io::Result<Vec<Chunk>> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < BATCH_BYTES
        && let Some(chunk) = chunks.next().transpose()?
    {
        bytes += chunk.size();
        batch.push(chunk);
    }
    Ok(batch)
}
