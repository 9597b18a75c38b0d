//! Turns the blobs of schema 2, which were rows of 1 MiB within their run, into chunks in the database.

use super::places::Places;
use super::put::ChunkRow;
use super::tree::{Chunk, Content};
use crate::store::sql::{Statement, Transaction};
use crate::store::{Result, Store};

impl Store {
    /// Each part becomes one chunk.
    pub(in crate::store) async fn move_parts_to_chunks(&self, transaction: &mut Transaction) -> Result<()> {
        let (mut run, mut owner, mut hash) = (String::new(), i64::MIN, String::new());
        loop {
            let next = self.query(
                "SELECT run, owner, hash FROM blob_parts WHERE (run, owner, hash) > ($1, $2, $3)
                 ORDER BY run, owner, hash LIMIT 1",
            );
            let Some(row) = next.bind(&run).bind(owner).bind(&hash).fetch_optional(&mut *transaction).await? else {
                return Statement::script("DROP TABLE blob_parts").execute(transaction).await.map(drop);
            };
            (run, owner, hash) = (row.text(0)?, row.number(1)?, row.text(2)?);
            let mut parts = Vec::new();
            loop {
                let find =
                    self.query("SELECT data FROM blob_parts WHERE run = $1 AND owner = $2 AND hash = $3 AND part = $4");
                let find = find.bind(&run).bind(owner).bind(&hash).bind(parts.len() as i64);
                let Some(part) = find.fetch_optional(&mut *transaction).await? else { break };
                let content = Content::Bytes(part.into_bytes(0)?);
                parts.push(self.insert_chunk(transaction, content).await?);
            }
            let root = self.insert_chunk(transaction, Content::List(parts)).await?;
            let hold = self.query("INSERT INTO blobs VALUES ($1, $2, $3, $4)");
            hold.bind(&run).bind(owner).bind(&hash).bind(root).execute(&mut *transaction).await?;
        }
    }

    async fn insert_chunk(&self, transaction: &mut Transaction, content: Content) -> Result<String> {
        let chunk = Chunk::new(content);
        let (hash, rows) = (chunk.hash.clone(), [ChunkRow::new(chunk, &Places::new(None))?]);
        self.insert_chunks(transaction, &rows).await.map(|_| hash)
    }
}
