//! Files, stored by hash and moved a part at a time. Each belongs to one run, so runs share nothing.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sqlx::Row;
use tempfile::{NamedTempFile, TempPath};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::sql::Columns;
use super::{Result, Store, StoreError, patiently};
use crate::trial::{RunId, TrialNumber};

const PART: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    /// SHA-256, in hex.
    pub hash: String,
    pub size: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Eval,
    Trial(TrialNumber),
}

impl Owner {
    fn column(self) -> i64 {
        match self {
            Self::Eval => -1,
            Self::Trial(trial) => trial,
        }
    }
}

async fn next_part(file: &mut File) -> Result<Vec<u8>> {
    let mut part = Vec::new();
    file.take(PART).read_to_end(&mut part).await?;
    Ok(part)
}

impl Store {
    /// Waits out any outage, part by part.
    pub async fn put_blob(&self, run: &RunId, owner: Owner, path: &Path) -> Result<Blob> {
        let mut file = File::open(path).await?;
        let size = file.metadata().await?.len();
        let mut hasher = Sha256::new();
        for _ in 0..size.div_ceil(PART) {
            hasher.update(next_part(&mut file).await?);
        }
        let blob = Blob { hash: hex::encode(hasher.finalize()), size };

        let mut file = File::open(path).await?;
        for part in 0..size.div_ceil(PART) as i64 {
            let data = next_part(&mut file).await?;
            patiently(|| {
                let insert = self.query("INSERT INTO blobs VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING");
                self.write("blob", insert.bind(&run.0).bind(owner.column()).bind(&blob.hash).bind(part).bind(&data))
            })
            .await?;
        }
        Ok(blob)
    }

    /// Copies a blob to a temporary file. Waits out any outage, part by part.
    pub async fn get_blob(&self, run: &RunId, owner: Owner, blob: &Blob) -> Result<TempPath> {
        let (file, path) = NamedTempFile::with_prefix("evalq-")?.into_parts();
        let mut file = File::from_std(file);
        for part in 0..blob.size.div_ceil(PART) as i64 {
            let rows = patiently(|| async {
                let find =
                    self.query("SELECT data FROM blobs WHERE run = $1 AND owner = $2 AND hash = $3 AND part = $4");
                Ok(find.bind(&run.0).bind(owner.column()).bind(&blob.hash).bind(part).fetch_all(&self.reader).await?)
            });
            let row = rows.await?.pop().ok_or_else(|| StoreError::Failed("the files are no longer stored".into()))?;
            file.write_all(row.try_get(0)?).await?;
        }
        file.flush().await?;
        Ok(path)
    }

    /// Drops the trials' files of runs that ended longer ago than `age`. Transcripts and scores stay.
    pub async fn expire_files(&self, age: Duration) -> Result<()> {
        let find = self.query("SELECT id FROM runs WHERE keeps_files = 1 AND finished_at < {now} - $1");
        for row in find.bind(i64::try_from(age.as_millis()).unwrap_or(i64::MAX)).fetch_all(&self.reader).await? {
            let run = row.text(0)?;
            let mut transaction = self.begin("expire").await?;
            self.query("DELETE FROM blobs WHERE run = $1 AND owner >= 0").bind(&run).execute(&mut *transaction).await?;
            self.query("UPDATE runs SET keeps_files = 0 WHERE id = $1").bind(&run).execute(&mut *transaction).await?;
            transaction.commit().await?;
        }
        Ok(())
    }
}
