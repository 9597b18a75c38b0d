//! Who is alive: the workers, and the coordinator that leads.

use std::time::Duration;

use super::sql::Columns;
use super::{LEASE, Result, Store};
use crate::report::WorkerStatus;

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
        let alive = self.query("SELECT status FROM workers WHERE seen_at > {now} - $1 ORDER BY id");
        alive.bind(LEASE.as_millis() as i64).fetch_all(&self.reader).await?.iter().map(|row| row.json(0)).collect()
    }

    /// Takes or keeps the lead for `term`, unless another coordinator has it. A term of zero gives it up.
    pub async fn lead(&self, coordinator: &str, term: Duration) -> Result<bool> {
        let lead = self.query(
            "UPDATE deployment SET leader = $1, leads_until = {now} + $2 WHERE leader = $1 OR leads_until <= {now}",
        );
        Ok(self.write("lead", lead.bind(coordinator).bind(term.as_millis() as i64)).await? == 1)
    }
}
