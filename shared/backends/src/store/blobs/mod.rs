//! Blobs: the files of runs and trials. Each is a tree of chunks, and all runs share the chunks.

mod collect;
mod get;
mod migrate;
mod places;
mod put;
mod texts;
mod tree;

use std::path::Path;
use std::time::Duration;

use evalq_core::files::Blob;
use evalq_core::trial::{RunId, TrialNumber};
use futures::TryStreamExt;
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;

pub(super) use self::places::Places;
pub(super) use self::texts::{
    LongTexts, has_long_text, hash_in_placeholder, parse_skipping_long_texts, parse_with_placeholders,
};
use self::tree::Tree;
use super::sql::{Statement, Transaction};
use super::{Result, Store, with_retry};

const BLOBS_PER_STATEMENT: i64 = 256;

#[derive(Clone, Copy, Debug)]
pub enum Owner {
    /// Its assets, and the long texts of its samples and logs. They last as long as the run.
    Eval,
    Trial(TrialNumber),
    /// Those of a trial's scorers. A new checkpoint replaces the trial's own files, and leaves these.
    Logs(TrialNumber),
}

impl Owner {
    fn column(self) -> i64 {
        match self {
            Self::Eval => -1,
            Self::Trial(trial) => trial,
            Self::Logs(trial) => -2 - trial,
        }
    }
}

impl Store {
    /// Writes only the chunks that are not stored yet. Waits through any outage.
    pub async fn put_blob(&self, run: &RunId, owner: Owner, path: &Path) -> Result<Blob> {
        let size = tokio::fs::metadata(path).await?.len();
        let roots = self.put_trees(run, owner, || std::fs::File::open(path).map(Tree::of)).await?;
        Ok(Blob { hash: roots.concat(), size })
    }

    /// Copies a blob to a temporary file. Waits through any outage.
    pub async fn get_blob(&self, run: &RunId, owner: Owner, blob: &Blob) -> Result<TempPath> {
        let (file, path) = NamedTempFile::with_prefix("evalq-")?.into_parts();
        // Schema 2 stored no row for an empty file.
        if blob.size == 0 {
            return Ok(path);
        }
        let found = with_retry(|| {
            let find = self.query("SELECT root FROM blobs WHERE run = $1 AND owner = $2 AND hash = $3");
            find.bind(&run.0).bind(owner.column()).bind(&blob.hash).fetch_optional(&self.reader)
        });
        let root = found.await?.ok_or_else(get::gone)?.text(0)?;
        let mut contents = std::pin::pin!(self.contents(with_retry(|| self.leaves(&root)).await?, true));
        let mut file = tokio::fs::File::from_std(file);
        while let Some(bytes) = contents.try_next().await? {
            file.write_all(&bytes).await?;
        }
        file.flush().await?;
        Ok(path)
    }

    /// Whether any of a trial's own files or its scorers' logs are stored.
    pub async fn has_files(&self, run: &RunId, trial: TrialNumber) -> Result<bool> {
        let find = self.query("SELECT owner FROM blobs WHERE run = $1 AND owner IN ($2, $3) LIMIT 1").bind(&run.0);
        let find = find.bind(Owner::Trial(trial).column()).bind(Owner::Logs(trial).column());
        Ok(!find.fetch_all(&self.reader).await?.is_empty())
    }

    /// Drops the trials' files of runs that ended longer ago than `age`. Transcripts and scores stay, and so do
    /// the files of an errored trial, from which a retry goes on.
    pub async fn expire_files(&self, age: Duration) -> Result<()> {
        // A retry may open the run again meanwhile.
        let expired = "owner <> -1 AND (SELECT finished_at FROM runs WHERE id = blobs.run) IS NOT NULL
                       AND (SELECT state FROM trials WHERE trials.run = blobs.run
                            AND n = CASE WHEN owner < 0 THEN -2 - owner ELSE owner END) <> 'errored'";
        let find = self.query("SELECT id FROM runs WHERE keeps_files = 1 AND finished_at < {now} - $1");
        for row in find.bind(i64::try_from(age.as_millis()).unwrap_or(i64::MAX)).fetch_all(&self.reader).await? {
            let run = RunId(row.text(0)?);
            self.drop_blobs(&run, expired).await?;
            let mark = self.query("UPDATE runs SET keeps_files = 0 WHERE id = $1 AND finished_at IS NOT NULL");
            self.write("expire", mark.bind(&run.0)).await?;
        }
        Ok(())
    }

    /// Drops a trial's files, but for those of this hash.
    pub(super) async fn drop_replaced(
        &self,
        transaction: &mut Transaction,
        (run, trial): (&str, TrialNumber),
        kept: &str,
    ) -> Result<()> {
        let delete = self.query("DELETE FROM blobs WHERE run = $1 AND owner = $2 AND hash <> $3 RETURNING root");
        self.release(transaction, delete.bind(run).bind(trial).bind(kept)).await
    }

    /// Drops those of a run's blobs for which `condition` holds.
    pub(super) async fn drop_blobs(&self, run: &RunId, condition: &str) -> Result<()> {
        let mut strides = Strides::of(run);
        let text = format!("DELETE FROM blobs WHERE {{stride}} AND {condition} RETURNING root");
        while let Some(delete) = strides.next(self, &text).await? {
            let mut transaction = self.begin("delete").await?;
            self.release(&mut transaction, delete).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    /// No chunk is copied.
    pub(super) async fn copy_blobs(&self, from: &RunId, to: &RunId, condition: &str) -> Result<()> {
        let mut strides = Strides::of(from);
        let text = format!(
            "INSERT INTO blobs SELECT $6, owner, hash, root FROM blobs WHERE {{stride}} AND {condition}
             ON CONFLICT DO NOTHING"
        );
        while let Some(copy) = strides.next(self, &text).await? {
            self.write("admit", copy.bind(&to.0)).await?;
        }
        Ok(())
    }

    /// `delete` returns the roots of the blobs that it deletes.
    async fn release(&self, transaction: &mut Transaction, delete: Statement) -> Result<()> {
        let rows = delete.fetch_all(&mut *transaction).await?;
        let roots = rows.iter().map(|row| row.text(0)).collect::<Result<Vec<_>>>()?;
        self.loosen_chunks(transaction, &roots, Duration::ZERO).await
    }
}

/// Goes through a run's blobs, a few at a time.
struct Strides<'a> {
    run: &'a RunId,
    /// The last owner and hash so far.
    done: (i64, String),
}

impl<'a> Strides<'a> {
    fn of(run: &'a RunId) -> Self {
        Self { run, done: (i64::MIN, String::new()) }
    }

    /// `text` with `{stride}` standing for the next few. Its own placeholders start at `$6`.
    async fn next(&mut self, store: &Store, text: &str) -> Result<Option<Statement>> {
        let later = "run = $1 AND (owner, hash) > ($2, $3)";
        let after_done = |text: &str| store.query(text).bind(&self.run.0).bind(self.done.0).bind(&self.done.1);
        let find = after_done(&format!("SELECT owner, hash FROM blobs WHERE {later} ORDER BY owner, hash LIMIT $4"));
        let Some(last) = find.bind(BLOBS_PER_STATEMENT).fetch_all(&store.reader).await?.pop() else { return Ok(None) };
        let end = (last.number(0)?, last.text(1)?);
        let statement = after_done(&text.replace("{stride}", &format!("{later} AND (owner, hash) <= ($4, $5)")));
        let statement = statement.bind(end.0).bind(&end.1);
        self.done = end;
        Ok(Some(statement))
    }
}
