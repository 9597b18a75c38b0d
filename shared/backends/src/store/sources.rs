//! Links a run's trials to those of the runs that it reuses, and reads what those have stored.

use std::collections::HashMap;

use evalq_core::events::Event;
use evalq_core::trial::{RunId, TrialNumber};
use serde::de::DeserializeOwned;

use super::sql::{ROW_STRIDE, Row, strides};
use super::{Result, RunRow, Store, with_retry};

/// What one trial of another run has stored. `R` is a reply that is kept for a solver which starts again.
pub struct ReusableTrial<R> {
    pub log: Vec<Event>,
    /// Only an unfinished trial has any.
    pub replies: Vec<R>,
}

type BySource<R> = HashMap<RunId, ReusableTrial<R>>;

impl Store {
    /// Links each trial of a hidden run to the one of `source` with the same sample id and epoch. Says how many samples
    /// the two share. Retries through any outage.
    pub async fn link_source(&self, run: &RunId, (samples, epochs): (i64, i64), source: &RunRow) -> Result<u64> {
        let mut positions = HashMap::new();
        for stride in strides(source.trials.total as i64 / source.epochs, ROW_STRIDE) {
            positions.extend(with_retry(|| self.sample_ids(&source.id, stride)).await?);
        }
        let (mut shared, shared_epochs) = (0, epochs.min(source.epochs));
        for stride in strides(samples, (ROW_STRIDE / shared_epochs).max(1)) {
            let mut links = Vec::new();
            for (id, own) in with_retry(|| self.sample_ids(run, stride)).await? {
                let Some(other) = positions.get(&id) else { continue };
                links.extend((0..shared_epochs).map(|epoch| (own * epochs + epoch, other * source.epochs + epoch)));
                shared += 1;
            }
            with_retry(|| self.add_links(run, &source.id, &links)).await?;
        }
        Ok(shared)
    }

    async fn sample_ids(&self, run: &RunId, (start, end): (i64, i64)) -> Result<Vec<(String, i64)>> {
        let find = self.query("SELECT id, n FROM samples WHERE run = $1 AND n >= $2 AND n < $3");
        let rows = find.bind(&run.0).bind(start).bind(end).fetch_all(&self.reader).await?;
        rows.iter().map(|row| Ok((row.text(0)?, row.number(1)?))).collect()
    }

    async fn add_links(&self, run: &RunId, source: &RunId, links: &[(TrialNumber, TrialNumber)]) -> Result<()> {
        let mut transaction = self.begin("admit").await?;
        let insert = "INSERT INTO sources {rows} ON CONFLICT DO NOTHING";
        self.batch(insert, links, |statement, (own, other)| {
            statement.bind(&run.0).bind(own).bind(&source.0).bind(other)
        })
        .execute(&mut transaction)
        .await?;
        transaction.commit().await
    }

    /// For each of these trials, what the trials that it is linked to have stored. A piece of a log that cannot be read
    /// is left out, with all that follows it.
    pub async fn earlier<R: DeserializeOwned>(
        &self,
        trials: &[(&RunId, TrialNumber)],
    ) -> Result<HashMap<(RunId, TrialNumber), BySource<R>>> {
        let find = |table: &str, column: &str, is_log: u8| {
            format!(
                "SELECT v_run, v_n, source, start, {column}, CAST({is_log} AS BIGINT)
                 FROM v CROSS JOIN sources CROSS JOIN {table}
                 WHERE sources.run = v_run AND sources.trial = v_n
                   AND {table}.run = source AND {table}.trial = source_trial"
            )
        };
        let (logs, replies) = (find("history", "events", 1), find("replies", "replies", 0));
        let both = format!("WITH v (v_run, v_n) AS ({{rows}}) {logs} UNION ALL {replies} ORDER BY 4");
        let pieces = self
            .batch(&both, trials, |statement, (run, n)| statement.bind(&run.0).bind(n))
            .fetch_all(&self.reader)
            .await?;
        let (texts, mut found) = (self.long_texts(&pieces, 4).await?, HashMap::<_, BySource<R>>::new());
        let mut add = |piece: &Row| {
            let sources = found.entry((RunId(piece.text(0)?), piece.number(1)?)).or_default();
            let ReusableTrial { log, replies } =
                sources.entry(RunId(piece.text(2)?)).or_insert(ReusableTrial { log: Vec::new(), replies: Vec::new() });
            match (piece.number(5)?, piece.number(3)? as usize) {
                (0, _) => replies.extend(piece.json::<Vec<R>>(4)?),
                (_, start) if start <= log.len() => {
                    log.truncate(start);
                    log.extend(texts.json::<Vec<Event>>(piece, 4)?);
                }
                _ => {}
            }
            Result::<()>::Ok(())
        };
        for piece in &pieces {
            if let Err(error) = add(piece) {
                tracing::warn!("some replies cannot be reused: {error}");
            }
        }
        Ok(found)
    }
}
