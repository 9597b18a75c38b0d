//! Finds runs, and reports their status.
//!
//! Counts are always exact. Scores are worked out on the spot for a small run or one at rest. Those of a large run in
//! progress come from the summary that upkeep last stored, so that asking costs the same at any size.

use std::ops::Range;
use std::time::Duration;

use evalq_backends::store::{Fact, RunRow, Summary};
use evalq_core::diagnostics::{excerpt, suggest};
use evalq_core::report::RunStatus;
use evalq_core::transcript::Usage;
use evalq_core::trial::{RunId, RunState, TrialNumber};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::{Coordinator, waiting};

/// A run with no more finished trials than this is summarised whenever it is asked about.
pub(crate) const SMALL: u64 = 5000;

/// An unknown sample id is compared with this many of the run's own.
const SUGGESTED_IDS: i64 = 1000;

impl Coordinator {
    /// By id, or by the start of one.
    pub async fn find(&self, name: &str) -> Result<RunRow> {
        let missing = || Error::NotFound(format!("there is no run `{}`; `evalq runs` lists them", excerpt(name)));
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(missing());
        }
        let id = RunId(name.to_ascii_lowercase());
        if let Some(run) = self.store.run(&id).await? {
            return Ok(run);
        }
        match self.store.runs_by_prefix(&id.0).await?.as_slice() {
            [] => Err(missing()),
            [only] => self.store.run(only).await?.ok_or_else(missing),
            [first, second, ..] => {
                Err(Error::NotFound(format!("`{name}` could be {first} or {second}; give more of the id")))
            }
        }
    }

    pub(crate) async fn trials_of(&self, run: &RunRow, sample: &str) -> Result<Range<TrialNumber>> {
        if let Some(trials) = self.store.trials_of(run, sample).await? {
            return Ok(trials);
        }
        let known = self.store.first_sample_ids(run, SUGGESTED_IDS).await?;
        let advice = suggest(sample, known.iter().map(String::as_str));
        Err(Error::NotFound(format!("run {} has no sample `{}`{advice}", run.id, excerpt(sample))))
    }

    /// Epochs count from 1.
    pub(crate) async fn trial_of(&self, run: &RunRow, sample: &str, epoch: u32) -> Result<TrialNumber> {
        let trial = self.trials_of(run, sample).await?.nth((epoch as usize).wrapping_sub(1));
        trial.ok_or_else(|| Error::NotFound(format!("run {} has no epoch {epoch}", run.id)))
    }

    /// Whether it is an embedded run that no process owns.
    pub(crate) fn is_abandoned(&self, run: &RunRow) -> bool {
        self.owners.as_ref().is_some_and(|owners| !owners.is_owned(&run.id))
    }

    /// Asking for a small run's status completes it, so its summary is not waited for.
    pub(crate) fn has_nothing_to_wait_for(&self, run: &RunRow) -> bool {
        let lacks_only_summary = run.trials.are_all_finished() && !run.has_metrics;
        run.is_at_rest() || (lacks_only_summary && run.trials.total <= SMALL) || self.is_abandoned(run)
    }

    /// The run's status as soon as it is at rest, or after `timeout`.
    pub async fn wait(&self, mut run: RunRow, timeout: Duration) -> Result<RunStatus> {
        let began = Instant::now();
        while began.elapsed() < timeout && !self.has_nothing_to_wait_for(&run) {
            // Often enough that waiting adds about a hundredth to the run's time, and seldom while its end is far off.
            let age = Duration::from_millis((run.read_at - run.created_at).max(0) as u64);
            let shortest = Duration::from_millis(if run.trials.pending > 500 { 20 } else { 4 });
            sleep((age / 50).clamp(shortest, Duration::from_millis(100))).await;
            run = self.find(&run.id.0).await?;
        }
        self.status(run).await
    }

    pub async fn status(&self, mut run: RunRow) -> Result<RunStatus> {
        let abandoned = run.state != RunState::Completed && self.is_abandoned(&run);
        let summary = self.current_summary(&mut run, abandoned).await?;
        let mut trials = run.trials;
        if abandoned {
            (trials.pending, trials.running) = (trials.pending + trials.running, 0);
        }
        let mut usage = Usage::default();
        self.store.facts::<Usage>(&run.id, Fact::Spend).await?.into_iter().for_each(|(_, spent)| usage += spent);
        let (reason, waiting) = self.reason_and_waiting(&run, abandoned).await?;
        Ok(RunStatus {
            reason,
            waiting,
            images: self.store.facts(&run.id, Fact::Image).await?.into_iter().collect(),
            notes: self.store.facts::<()>(&run.id, Fact::Note).await?.into_iter().map(|(note, ())| note).collect(),
            created_at: jiff::Timestamp::from_millisecond(run.created_at).unwrap_or_default().to_string(),
            seconds: (run.finished_at.unwrap_or(run.read_at) - run.created_at) as f64 / 1000.0,
            partial: !run.trials.are_all_finished() || run.state == RunState::Running,
            id: run.id,
            name: run.header.name,
            model: run.header.model,
            params: run.header.params,
            owner: Some(run.owner).filter(|owner| !owner.is_empty()),
            priority: run.priority,
            tools: run.header.tools,
            agents: run.header.agents,
            skipped: run.header.skipped,
            sources: run.header.sources,
            max_errored: run.header.max_errored,
            state: run.state,
            epochs: run.epochs as u32,
            trials,
            scores: summary.scores,
            metrics: run.metrics,
            ended_by: summary.ended_by,
            problems: summary.problems,
            missed: summary.missed,
            usage,
            forked_from: run.header.forked_from,
            reuses: run.header.reuses,
            reused_calls: summary.reused_calls,
            per_trial: summary.per_trial,
        })
    }

    pub(crate) async fn current_summary(&self, run: &mut RunRow, abandoned: bool) -> Result<Summary> {
        let at_rest = abandoned || run.is_at_rest();
        if run.summary_is_current || !(at_rest || run.trials.finished() <= SMALL) {
            return Ok(run.summary.take().unwrap_or_default());
        }
        let summary = self.summarise(run).await?;
        if at_rest || run.trials.are_all_finished() {
            self.store.save_summaries(&[(&run.id, run.revision, summary.clone())]).await?;
            // Saving may have completed the run.
            let saved = self.find(&run.id.0).await?;
            if saved.revision == run.revision {
                *run = saved;
            }
        }
        Ok(summary)
    }

    /// The run's `reason` and `waiting`.
    async fn reason_and_waiting(&self, run: &RunRow, abandoned: bool) -> Result<(Option<String>, Option<String>)> {
        if run.state != RunState::Running {
            return Ok((run.reason.clone(), None));
        }
        if abandoned {
            return Ok((Some(format!("no process is working on it; finish it with `evalq resume {}`", run.id)), None));
        }
        Ok(waiting::explain(run, &self.store.workers().await?, self.owners.is_some()))
    }
}
