//! Reads a tree of chunks back, and checks every chunk's bytes against its hash.

use bytes::Bytes;
use evalq_core::blocking::blocking;
use futures::{Stream, StreamExt, stream};

use super::places::Place;
use super::put::REQUESTS_AT_ONCE;
use super::tree::{Chunk, Content};
use crate::store::sql::Row;
use crate::store::{Result, Store, StoreError, with_retry};

/// Where to find a chunk.
pub struct Address {
    hash: String,
    place: Place,
    object: String,
}

pub fn gone() -> StoreError {
    StoreError::Failed("the files are no longer stored".into())
}

pub fn place_in(row: &Row, column: usize) -> Result<Place> {
    row.text(column)?.parse().map_err(|_| StoreError::Failed("a chunk is in an unknown place".into()))
}

fn address(row: &Row) -> Result<Address> {
    Ok(Address { hash: row.text(0)?, place: place_in(row, 1)?, object: row.text(2)? })
}

impl Store {
    /// The chunks under `root` that hold bytes, in order.
    pub(super) async fn leaves(&self, root: &str) -> Result<Vec<Address>> {
        let find = self.query("SELECT hash, place, object FROM chunks WHERE hash = $1").bind(root);
        let root = address(&find.fetch_optional(&self.reader).await?.ok_or_else(gone)?)?;
        let (mut leaves, mut ahead) = (Vec::new(), vec![root]);
        while let Some(next) = ahead.pop() {
            if next.place != Place::Links {
                leaves.push(next);
                continue;
            }
            let find = self.query(
                "SELECT hash, place, object FROM chunk_links CROSS JOIN chunks
                 WHERE parent = $1 AND hash = child ORDER BY position",
            );
            let rows = find.bind(&next.hash).fetch_all(&self.reader).await?;
            let children = rows.iter().map(address).collect::<Result<Vec<_>>>()?;
            if Chunk::new(Content::List(children.iter().map(|child| child.hash.clone()).collect())).hash != next.hash {
                return Err(gone());
            }
            ahead.extend(children.into_iter().rev());
        }
        Ok(leaves)
    }

    /// Their bytes in order, with a few fetched ahead. With `waits`, an outage is waited for.
    pub(super) fn contents(
        &self,
        leaves: Vec<Address>,
        waits: bool,
    ) -> impl Stream<Item = Result<Vec<u8>>> + Send + use<> {
        let store = self.clone();
        let fetches = stream::iter(leaves).map(move |leaf| {
            let store = store.clone();
            async move { if waits { with_retry(|| store.content(&leaf)).await } else { store.content(&leaf).await } }
        });
        fetches.buffered(REQUESTS_AT_ONCE).boxed()
    }

    async fn content(&self, leaf: &Address) -> Result<Vec<u8>> {
        let compressed: Bytes = if leaf.place == Place::Database {
            let find = self.query("SELECT data FROM chunks WHERE hash = $1").bind(&leaf.hash);
            find.fetch_optional(&self.reader).await?.ok_or_else(gone)?.into_bytes(0)?.into()
        } else {
            let found = self.places.objects(leaf.place)?.get(&leaf.object).await?;
            if found.is_none() && leaf.place == Place::Url {
                self.confirm_objects().await?;
            }
            found.ok_or_else(|| StoreError::Failed(format!("the stored object {} is lost", leaf.object)))?
        };
        let chunk = blocking(move || {
            Ok::<_, StoreError>(zstd::decode_all(&compressed[..]).ok().map(Content::Bytes).map(Chunk::new))
        });
        match chunk.await? {
            Some(Chunk { hash, content: Content::Bytes(bytes), .. }) if hash == leaf.hash => Ok(bytes),
            _ => Err(StoreError::Failed(format!("the stored chunk {} is damaged", leaf.hash))),
        }
    }
}
