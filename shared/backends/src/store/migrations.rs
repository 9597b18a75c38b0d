//! Brings a database up to this binary's schema. A released migration is never edited; a change is a new one.

use evalq_core::plan::compile_tools;
use evalq_core::trial::{Score, Scores};
use indexmap::IndexMap;
use serde_json::{Value, from_value, json};

use super::scores::cells;
use super::sql::{ROW_STRIDE, Statement, Transaction, strides};
use super::{Result, Store, StoreError};

const MIGRATIONS: [&str; 11] = [
    include_str!("../../migrations/0001_initial.sql"),
    include_str!("../../migrations/0002_clocks.sql"),
    include_str!("../../migrations/0003_scores.sql"),
    include_str!("../../migrations/0004_metrics.sql"),
    include_str!("../../migrations/0005_finishes.sql"),
    include_str!("../../migrations/0006_people.sql"),
    include_str!("../../migrations/0007_capacity.sql"),
    include_str!("../../migrations/0008_chunks.sql"),
    include_str!("../../migrations/0009_research.sql"),
    include_str!("../../migrations/0010_forks.sql"),
    include_str!("../../migrations/0011_progress.sql"),
];

impl Store {
    /// Returns the deployment's id and its secret.
    pub(super) async fn migrate(&self) -> Result<(String, String)> {
        // A database that is up to date opens without a write lock.
        let current = "SELECT id, (SELECT max(version) FROM migrations), secret FROM deployment";
        if let Ok(row) = self.query(current).fetch_one(&self.writer).await
            && row.number(1)? == MIGRATIONS.len() as i64
        {
            return Ok((row.text(0)?, row.text(2)?));
        }

        let mut transaction = self.begin("migrate").await?;
        self.lock_out_others(&mut transaction).await?;
        Statement::script("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)")
            .execute(&mut transaction)
            .await?;
        let applied = self
            .query("SELECT coalesce(max(version), 0) FROM migrations")
            .fetch_one(&mut transaction)
            .await?
            .number(0)?;
        if applied > MIGRATIONS.len() as i64 {
            return Err(StoreError::Failed(format!(
                "this evalq is older than its database, whose schema is version {applied}, not {}; upgrade evalq",
                MIGRATIONS.len()
            )));
        }
        for (version, text) in (1_i64..).zip(MIGRATIONS).skip(applied as usize) {
            Statement::script(text.replace("BYTEA", self.dialect.blob)).execute(&mut transaction).await?;
            if version == 3 {
                self.move_scores_to_rows(&mut transaction).await?;
                self.compile_plans(&mut transaction).await?;
            } else if version == 5 {
                self.list_earlier_finishes(&mut transaction).await?;
            } else if version == 8 {
                self.move_parts_to_chunks(&mut transaction).await?;
            }
            self.query("INSERT INTO migrations VALUES ($1)").bind(version).execute(&mut transaction).await?;
        }
        if applied == 0 {
            let id = hex::encode(rand::random::<[u8; 6]>());
            self.query("INSERT INTO deployment (id) VALUES ($1)").bind(id).execute(&mut transaction).await?;
        }
        let fill = self.query("UPDATE deployment SET secret = $1 WHERE secret = ''");
        fill.bind(hex::encode(rand::random::<[u8; 32]>())).execute(&mut transaction).await?;
        let row = self.query("SELECT id, secret FROM deployment").fetch_one(&mut transaction).await?;
        transaction.commit().await?;
        Ok((row.text(0)?, row.text(1)?))
    }

    async fn compile_plans(&self, transaction: &mut Transaction) -> Result<()> {
        for row in self.query("SELECT run FROM plans").fetch_all(&mut *transaction).await? {
            let run = row.text(0)?;
            let old =
                self.query("SELECT body FROM plans WHERE run = $1").bind(&run).fetch_one(&mut *transaction).await?;
            let update = self.query("UPDATE plans SET body = $2 WHERE run = $1").bind(&run);
            update.bind(first_plan(old.json(0)?)?.to_string()).execute(&mut *transaction).await?;
        }
        Ok(())
    }

    /// Schema 2 kept `[ended_by, {name: value}]` as JSON in the column that is now `ended_by`.
    async fn move_scores_to_rows(&self, transaction: &mut Transaction) -> Result<()> {
        for run in self.query("SELECT id, total FROM runs").fetch_all(&mut *transaction).await? {
            let (id, total) = (run.text(0)?, run.number(1)?);
            for (start, end) in strides(total, ROW_STRIDE) {
                let find = self.query("SELECT n, ended_by FROM trials WHERE run = $1 AND n >= $2 AND n < $3");
                let mut trials = Vec::new();
                for row in find.bind(&id).bind(start).bind(end).fetch_all(&mut *transaction).await? {
                    if let Some((ended_by, values)) = row.json::<Option<(Option<String>, IndexMap<_, _>)>>(1)? {
                        let scores =
                            values.into_iter().map(|(name, value)| (name, Score { value, ..Score::default() }));
                        trials.push((row.number(0)?, ended_by, cells(&Scores::from_iter(scores))?));
                    }
                }
                let update = "WITH v (v_run, v_n, v_ended_by) AS ({rows})
                              UPDATE trials SET ended_by = v_ended_by FROM v WHERE run = v_run AND n = v_n";
                self.batch(update, &trials, |statement, (trial, ended_by, _)| {
                    statement.bind(&id).bind(trial).bind(ended_by.as_deref())
                })
                .execute(&mut *transaction)
                .await?;
                let cells = trials.iter().flat_map(|(trial, _, cells)| cells.iter().map(|cell| (&*id, *trial, cell)));
                self.write_scores(transaction, &Vec::from_iter(cells)).await?;
            }
        }
        Ok(())
    }
}

/// Version 1 of a plan, from schema 2's, which held the eval as it was written.
fn first_plan(mut old: Value) -> Result<Value> {
    let mut eval = old["eval"].take();
    let map = |value: Value| if value.is_null() { json!({}) } else { value };
    let (entries, library) = (from_value(map(eval["tools"].take()))?, from_value(old["library"].take())?);
    let solver = |agent: Value| if agent.is_null() { agent } else { json!({"agent": agent}) };
    let mut overrides = map(eval["overrides"].take());
    for own in overrides.as_object_mut().into_iter().flat_map(|overrides| overrides.values_mut()) {
        own["solver"] = solver(own["agent"].take());
    }
    // That release took these for Harbor tasks, and never started the default sandbox.
    let has_sandboxes = overrides
        .as_object()
        .is_some_and(|all| !all.is_empty() && all.values().all(|own| own.get("sandbox").is_some()));
    let all_overridden = has_sandboxes && ["image", "build"].iter().all(|key| eval["sandbox"].get(key).is_none());
    let default_solver = Some(solver(eval["agent"].take())).filter(|solver| !solver.is_null());
    let mut plan = json!({
        "version": "V1",
        "generate": map(eval["generate"].take()),
        "params": map(eval["params"].take()),
        "clustered": !eval["cluster_by"].is_null(),
        "tools": compile_tools(&entries, &library, &from_value(eval["submit"].take())?),
        "default_task": {
            "sandbox": eval["sandbox"].take(),
            "limits": eval["limits"].take(),
            "solver": default_solver.unwrap_or(json!("loop")),
            "scorers": map(eval["scorers"].take()),
        },
        "overrides": overrides,
        "all_overridden": all_overridden,
        "prices": old["prices"].take(),
        "rescores": old["rescores"].take(),
    });
    for key in ["name", "model", "system", "epochs", "reduce", "budget", "require", "user", "monitor"] {
        plan[key] = eval[key].take();
    }
    Ok(plan)
}
