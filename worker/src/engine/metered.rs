//! One model call, which is charged to the run's budget and to a trial's clock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use evalq_backends::telemetry::metrics;
use evalq_core::providers::Price;
use evalq_core::transcript::Usage;

use super::runtime::EngineRuntime;
use crate::context::{Clock, Runtime, Signal};
use crate::models::{Caller, Hold, ModelError};

pub struct Metered<'a> {
    runtime: &'a EngineRuntime,
    clock: &'a Clock,
    /// Whether the provider has a request of it.
    is_out: AtomicBool,
}

impl<'a> Metered<'a> {
    pub fn new(runtime: &'a EngineRuntime, clock: &'a Clock) -> Self {
        Self { runtime, clock, is_out: AtomicBool::new(false) }
    }

    pub fn ended<T>(&self, outcome: T) -> T {
        self.is_out.store(false, Ordering::Relaxed);
        outcome
    }
}

impl Drop for Metered<'_> {
    fn drop(&mut self) {
        let EngineRuntime { host, run, .. } = self.runtime;
        if *self.is_out.get_mut() && *host.leaving.borrow() >= Signal::DropTurn {
            run.meter.record(host, Usage { dropped_calls: 1, ..Usage::default() });
            metrics::dropped_calls(1);
        }
    }
}

#[async_trait]
impl Caller for Metered<'_> {
    async fn admit(&self) -> Result<(), ModelError> {
        let EngineRuntime { host, run, .. } = self.runtime;
        let checks = async {
            host.writer.until_leases_hold().await;
            if run.signal(host) == Signal::Go {
                let exhausted = run.meter.exhausted(host).await;
                match exhausted.map_err(|error| ModelError::Unavailable(error.to_string().into()))? {
                    Some(reason) => run.pause(host, &reason).await,
                    None => return Ok(()),
                }
            }
            Err(ModelError::Halted)
        };
        self.clock.pause_for(checks).await.inspect(|()| self.is_out.store(true, Ordering::Relaxed))
    }

    async fn halted(&self) {
        self.runtime.signalled(Signal::Halt).await;
    }

    fn price(&self, model: &str) -> Option<Price> {
        self.runtime.run.plan.prices.get(model).copied()
    }

    async fn spent(&self, usage: Usage) {
        self.runtime.host.billing.add(&self.runtime.run.owner, usage);
        self.clock.pause_for(self.runtime.run.meter.add(&self.runtime.host, usage)).await;
    }

    fn pause_clock(&self, paused: bool) {
        self.clock.set_paused(paused);
    }

    fn refund(&self, lost: Duration) {
        self.clock.refund(lost);
    }

    fn charge(&self, time: Duration) {
        self.clock.charge(time);
    }

    fn hold(&self, model: &str, hold: Hold, is_held: bool) {
        let EngineRuntime { host, permit, .. } = self.runtime;
        host.permits.hold(permit.flow(), model, hold, is_held);
    }
}
