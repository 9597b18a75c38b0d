//! Follows the database: which flows have work that this worker can do, and which runs have been stopped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use evalq_backends::active_runs::ActiveRuns;
use evalq_backends::retry::Outage;
use evalq_backends::store::{self, ActiveRun, with_retry};
use evalq_core::flow::Flow;
use evalq_core::lane::Lane;
use evalq_core::plan::SandboxKind;
use evalq_core::trial::RunState;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::shares::FlowSize;
use super::{Host, intake, run_metrics};
use crate::context::Signal;

const POLL: Duration = Duration::from_millis(100);
const DOCKER_CHECK: Duration = Duration::from_secs(2);
/// An intake outlives its flow's last run by this long, so that the next one starts at once.
const INTAKE_LINGER: Duration = Duration::from_secs(60);

impl Host {
    /// The embedded engine has checked its own runs' needs before admitting them.
    pub(super) fn suits(&self, lane: &Lane) -> bool {
        !self.services.scope.is_fleet() || lane.suits(&self.capabilities.borrow())
    }

    /// Whether this worker can still do a lane's work, after a fault. One whose Docker has gone would otherwise fail
    /// every trial in the queue three times over. The next probe that finds Docker lets it go on.
    pub(super) async fn still_suits(&self, lane: &Lane) -> bool {
        if lane.needs().any(|need| need == SandboxKind::Image.name())
            && self.suits(lane)
            && let Ok(Err(why)) = timeout(DOCKER_CHECK, self.sandboxes.check(SandboxKind::Image)).await
        {
            tracing::warn!("images can no longer be run: {why}");
            self.capabilities.send_modify(|capabilities| capabilities.retain(|have| have != SandboxKind::Image.name()));
        }
        self.suits(lane)
    }
}

/// Never returns.
pub async fn follow_runs(host: &Arc<Host>, stop: &CancellationToken) {
    let mut watcher = Watcher { host, stop, active: ActiveRuns::default(), due: Vec::new(), intakes: HashMap::new() };
    loop {
        match watcher.look().await {
            Err(error) if !error.is_outage() => tracing::error!("{error}"),
            _ => {}
        }
        host.permits.report_load();
        sleep(POLL).await;
    }
}

struct Watcher<'a> {
    host: &'a Arc<Host>,
    stop: &'a CancellationToken,
    active: ActiveRuns,
    /// The runs whose metrics wait for a worker.
    due: Vec<Arc<ActiveRun>>,
    /// Each with when its flow last had a run.
    intakes: HashMap<Flow, (Instant, DropGuard)>,
}

impl Watcher<'_> {
    async fn look(&mut self) -> store::Result<()> {
        let updates = self.active.refresh(&self.host.services).await?;
        for run in updates.iter().filter_map(|update| update.new.as_ref()) {
            if let Some(known) = self.host.runs.lock().get(&run.id) {
                known.meter.set_budget(run.budget);
            }
        }
        if !updates.is_empty() {
            self.update_flows();
        }
        for run in self.due.iter().filter(|run| self.host.suits(run.flow.lane()) && !self.stop.is_cancelled()) {
            run_metrics::spawn(self.host, &run.id);
        }
        self.keep_intakes();
        self.signal_stopped().await
    }

    fn update_flows(&mut self) {
        let (mut sizes, mut flows) = (HashMap::<Flow, FlowSize>::new(), HashMap::new());
        for run in self.active.iter() {
            let size = sizes.entry(run.flow.clone()).or_default();
            *size = FlowSize { runs: size.runs + 1, sample_bytes: size.sample_bytes.max(run.sample_bytes) };
            flows.entry(run.flow.clone()).or_insert_with(|| run.id.clone());
        }
        self.host.permits.set_sizes(sizes);
        *self.host.flows.lock() = flows;
        self.due = self.active.iter().filter(|run| run.metrics_are_due).cloned().collect();
    }

    fn keep_intakes(&mut self) {
        let (host, now) = (self.host, Instant::now());
        for flow in host.flows.lock().keys().filter(|flow| host.suits(flow.lane())) {
            let start = || {
                let stop = self.stop.child_token();
                host.attempts.spawn(intake::take_from(host.clone(), flow.clone(), stop.clone()));
                (now, stop.drop_guard())
            };
            self.intakes.entry(flow.clone()).or_insert_with(start).0 = now;
        }
        self.intakes.retain(|_, (last_active, _)| now - *last_active < INTAKE_LINGER);
    }

    async fn signal_stopped(&self) -> store::Result<()> {
        let mut stopped = self.host.writer.held_runs();
        stopped.extend(self.host.runs.lock().values().cloned());
        stopped.retain(|run| self.active.get(&run.id).is_none());
        let ids = Vec::from_iter(stopped.iter().map(|run| &run.id));
        let rows = with_retry(|| self.host.services.store.runs_by_id(&ids)).await?;
        let states = HashMap::<_, _>::from_iter(rows.into_iter().map(|row| (row.id, row.state)));
        for run in &stopped {
            run.raise(match states.get(&run.id) {
                Some(RunState::Running) => continue,
                Some(RunState::Paused | RunState::Completed) => Signal::Halt,
                Some(RunState::Cancelled) | None => Signal::Abort,
            });
            self.host.forget(run);
        }
        Ok(())
    }
}
