//! The fleet: the workers that are alive, the work that waits for them, and the coordinator that leads.

use std::time::Duration;

use evalq_core::lane::{Backlog, Lane};
use evalq_core::report::WorkerStatus;

use super::sql::Row;
use super::{Result, Store};

impl Store {
    pub async fn announce_worker(&self, worker: &WorkerStatus) -> Result<()> {
        let announce = self.query(
            "INSERT INTO workers VALUES ($1, {now}, $2)
             ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at, status = excluded.status",
        );
        self.write("announce", announce.bind(&worker.id).bind(serde_json::to_string(worker)?)).await.map(drop)
    }

    /// Also forgets any worker that has been silent for a day.
    pub async fn retire_worker(&self, id: &str) -> Result<()> {
        let retire = self.query("DELETE FROM workers WHERE id = $1 OR seen_at < {now} - 86400000");
        self.write("announce", retire.bind(id)).await.map(drop)
    }

    /// Those heard from within one lease.
    pub async fn workers(&self) -> Result<Vec<WorkerStatus>> {
        self.workers_seen_within(self.lease).await
    }

    pub async fn workers_seen_within(&self, time: Duration) -> Result<Vec<WorkerStatus>> {
        let alive = self.query("SELECT status FROM workers WHERE seen_at > {now} - $1 ORDER BY id");
        alive.bind(time.as_millis() as i64).fetch_all(&self.reader).await?.iter().map(|row| row.json(0)).collect()
    }

    /// Of each lane that has a running run. Trials start in order, so a run's last pending one has waited longest.
    /// Metrics that are yet to be computed count as one trial, so that a fleet which scales by this keeps a worker.
    pub async fn backlog(&self) -> Result<Vec<Backlog>> {
        let lanes = self.query(
            "SELECT lane, CAST(sum(pending) AS BIGINT), coalesce(max(waited), 0) FROM (
                 SELECT lane,
                        total - completed - errored
                            - (SELECT count(*) FROM trials WHERE run = runs.id AND state = 'running')
                            + CASE WHEN completed + errored = total THEN has_metrics ELSE 0 END AS pending,
                        (SELECT {now} - CASE WHEN ready_at > runs.ready_at THEN ready_at ELSE runs.ready_at END
                         FROM trials WHERE run = runs.id AND state = 'pending' ORDER BY n DESC LIMIT 1) AS waited
                 FROM runs WHERE state = 'running'
             ) each_run GROUP BY lane",
        );
        let backlog = |row: &Row| {
            let oldest_wait = Duration::from_millis(row.number(2)?.max(0) as u64);
            Ok(Backlog { lane: Lane(row.text(0)?), trials: row.number(1)? as u64, oldest_wait })
        };
        lanes.fetch_all(&self.reader).await?.iter().map(backlog).collect()
    }

    /// Takes or renews leadership for `term`, unless another coordinator has it. A term of zero gives it up.
    pub async fn lead(&self, coordinator: &str, term: Duration) -> Result<bool> {
        let lead = self.query(
            "UPDATE deployment SET leader = $1, leads_until = {now} + $2 WHERE leader = $1 OR leads_until <= {now}",
        );
        Ok(self.write("lead", lead.bind(coordinator).bind(term.as_millis() as i64)).await? == 1)
    }
}
