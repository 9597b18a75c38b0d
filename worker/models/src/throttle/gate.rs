//! Stops all calls for a time, then lets one through as a probe, and opens if that one does not fail.
//!
//! A reply may take minutes, while a failure comes back about as quickly as the last one did. So the gate does not wait
//! for the probe's reply.

use std::time::Duration;

use tokio::time::Instant;

const MARGIN: Duration = Duration::from_millis(50);

/// How long a request has to be out before it counts as accepted, if the last failure took `latency` to come back.
pub fn time_to_fail(latency: Duration) -> Duration {
    2 * latency + MARGIN
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Gate {
    #[default]
    Open,
    Closed {
        until: Instant,
        /// How long the probe has to fail.
        probe_for: Duration,
    },
    Probing {
        until: Instant,
    },
}

impl Gate {
    /// When to ask again, if no call may pass now.
    pub fn shut_until(&self, now: Instant) -> Option<Instant> {
        match *self {
            Self::Closed { until, .. } | Self::Probing { until } => (now < until).then_some(until),
            Self::Open => None,
        }
    }

    /// Shortens no earlier closure. It does end the wait for a probe, which has failed.
    pub fn close(&mut self, until: Instant, probe_for: Duration) {
        let until = if let Self::Closed { until: earlier, .. } = *self { earlier.max(until) } else { until };
        *self = Self::Closed { until, probe_for };
    }

    /// For a call that the gate is not shut to.
    pub fn pass(&mut self, now: Instant) {
        *self = match *self {
            Self::Closed { probe_for, .. } => Self::Probing { until: now + probe_for },
            Self::Probing { .. } | Self::Open => Self::Open,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_that_fails_early_is_not_waited_for() {
        let (mut gate, now, second) = (Gate::Open, Instant::now(), Duration::from_secs(1));
        gate.close(now, 60 * second);
        gate.pass(now);
        gate.close(now + 2 * second, second);
        gate.close(now + second, second);
        assert_eq!(gate.shut_until(now), Some(now + 2 * second));
    }
}
