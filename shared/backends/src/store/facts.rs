//! A run's key-value records, each under a kind and a name.

pub use evalq_core::files::StoredAsset;
use evalq_core::transcript::Usage;
use evalq_core::trial::RunId;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::to_string;

use super::sql::Transaction;
use super::{Result, Store, StoreError};

#[derive(Clone, Copy, Debug, strum::AsRefStr)]
#[strum(serialize_all = "snake_case")]
pub enum Fact {
    /// A [`StoredAsset`], by its path beside the eval.
    Asset,
    /// What an image's name was pinned to.
    Image,
    /// The name is a text for the run's readers, and there is no value.
    Note,
    /// The [`Usage`] that one meter has counted. It is a total and not a step, so a repeated write adds nothing.
    Spend,
    /// The name is the key of pending scores, and a trial has shown that the model can supply what they lacked.
    Supplied,
    /// The name is an error key that has paused the run, and so will not again.
    PausedFor,
    /// What an Inspect task's metrics gave, by the run's revision.
    InspectResults,
    /// The log of the trial that the run is a fork of. It has no name.
    ForkedLog,
    /// The run was retried after the files of its completed trials had expired. It has no name and no value.
    ExpiredFiles,
}

/// The reading of one of a run's meters, for a [`Fact::Spend`].
#[derive(Clone, Debug)]
pub struct Spend {
    pub run: RunId,
    pub meter: String,
    pub usage: Usage,
}

impl Store {
    pub async fn facts<T: DeserializeOwned>(&self, run: &RunId, kind: Fact) -> Result<Vec<(String, T)>> {
        let find = self.query("SELECT name, value FROM facts WHERE run = $1 AND kind = $2 ORDER BY name");
        let rows = find.bind(&run.0).bind(kind.as_ref()).fetch_all(&self.reader).await?;
        rows.iter().map(|row| Ok((row.json(0)?, row.json(1)?))).collect()
    }

    pub async fn fact<T: DeserializeOwned>(&self, run: &RunId, kind: Fact, name: &str) -> Result<Option<T>> {
        let find = self.query("SELECT value FROM facts WHERE run = $1 AND kind = $2 AND name = $3");
        let found = find.bind(&run.0).bind(kind.as_ref()).bind(to_string(name)?).fetch_optional(&self.reader).await?;
        found.map(|row| row.json(0)).transpose()
    }

    /// The first value given for a name is kept, and is returned.
    pub async fn get_or_insert_fact<T: Serialize + DeserializeOwned>(
        &self,
        run: &RunId,
        kind: Fact,
        name: &str,
        value: &T,
    ) -> Result<T> {
        let insert = self.query("INSERT INTO facts VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING");
        self.write("fact", insert.bind(&run.0).bind(kind.as_ref()).bind(to_string(name)?).bind(to_string(value)?))
            .await?;
        self.fact(run, kind, name).await?.ok_or_else(|| StoreError::Failed("the run was deleted".into()))
    }

    /// A meter may come only once. Those of a deleted run are passed over.
    pub(super) async fn record_spend(&self, transaction: &mut Transaction, spend: &[Spend]) -> Result<()> {
        let rows = spend.iter().map(|spend| Ok((&spend.run.0, to_string(&spend.meter)?, to_string(&spend.usage)?)));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let record = "WITH v (v_run, v_kind, v_name, v_value) AS ({rows})
                      INSERT INTO facts SELECT id, v_kind, v_name, v_value FROM v CROSS JOIN runs WHERE id = v_run
                      ON CONFLICT (run, kind, name) DO UPDATE SET value = excluded.value";
        let recorded = self.batch(record, &rows, |statement, (run, meter, usage)| {
            statement.bind(*run).bind(Fact::Spend.as_ref()).bind(meter).bind(usage)
        });
        recorded.execute(&mut *transaction).await.map(drop)
    }
}
