//! Learns how many calls a server with a fixed number of slots takes at once from this worker.
//!
//! A full window is probed with one call more. A limit on the rate would accept that call after enough idle time, and a
//! server with slots never does, so each probe waits longer. A refusal below the size, or a probe that is accepted,
//! corrects the size, and lowers the confidence that slots are what the server limits.

use std::time::Duration;

use tokio::time::Instant;

use super::gate::time_to_fail;

const MAX_CONFIDENCE: i32 = 5;
const ENOUGH_CONFIDENCE: i32 = 2;
const RESIZE_PENALTY: i32 = 2;
/// The server may have grown, or calls that hang may keep the window full.
const LONGEST_WITHOUT_PROBE: Duration = Duration::from_secs(20);
/// A pace leaves so few slots idle much of the time, and other workers take them, so less evidence has to do.
const FEW: usize = 4;

/// A reply that is on its way back has left its slot, so the count of calls in flight is not exact.
fn is_about(count: usize, other: usize) -> bool {
    count.abs_diff(other) <= (count.max(other) / 8).min(2)
}

#[derive(Debug)]
pub struct Window {
    size: usize,
    /// The size after the last large correction.
    expected: usize,
    confidence: i32,
    /// How long nothing must have been sent before the next probe.
    idle_time: Duration,
    sent_at: Instant,
    refused_at: Instant,
    /// A probe is out, and is taken for accepted at this time.
    probe: Option<Instant>,
}

impl Window {
    /// If two refusals point to slots. They came beside `before` and `size` calls, with at most `peak` in between.
    pub fn detect(before: usize, peak: usize, size: usize, idle_time: Duration, now: Instant) -> Option<Self> {
        let confidence = match size {
            0 => return None,
            1..=FEW if size.abs_diff(before) <= 1 => ENOUGH_CONFIDENCE - i32::from(size != before),
            _ if is_about(size, before) && is_about(size, peak) => 0,
            _ => return None,
        };
        Some(Self { size, expected: size, confidence, idle_time, sent_at: now, refused_at: now, probe: None })
    }

    /// Whether slots still explain the refusals.
    pub fn holds(&mut self, now: Instant) -> bool {
        if self.probe.take_if(|accepted| *accepted <= now).is_some() {
            self.resize(self.size + 1);
        }
        self.size > 0 && self.confidence >= 0
    }

    /// Whether calls need no pace.
    pub fn is_sure(&self) -> bool {
        self.confidence >= ENOUGH_CONFIDENCE
    }

    /// When to ask again, if no call may go beside `in_flight` others.
    pub fn full_until(&self, in_flight: usize, now: Instant) -> Option<Instant> {
        let due = (self.sent_at + self.idle_time).min(self.refused_at + LONGEST_WITHOUT_PROBE);
        self.probe.or((now < due).then_some(due)).filter(|_| in_flight >= self.size)
    }

    /// `latency` is how long a refusal takes to come back.
    pub fn sent(&mut self, concurrent: usize, latency: Duration, now: Instant) {
        self.sent_at = now;
        if concurrent >= self.size {
            self.probe = Some(now + time_to_fail(latency));
        }
    }

    /// True if the window was full.
    pub fn refused(&mut self, concurrent: usize, now: Instant) -> bool {
        let was_full = self.probe.take().is_some() || concurrent >= self.size;
        if was_full {
            self.confidence = (self.confidence + 1).min(MAX_CONFIDENCE);
            self.idle_time = (2 * self.idle_time).min(LONGEST_WITHOUT_PROBE);
        }
        self.refused_at = now;
        self.shrink_to(if was_full { self.size } else { concurrent });
        was_full
    }

    pub fn shrink_to(&mut self, size: usize) {
        self.resize(size.min(self.size));
    }

    fn resize(&mut self, size: usize) {
        self.size = size;
        if !is_about(size, self.expected) {
            (self.expected, self.confidence) = (size, self.confidence - RESIZE_PENALTY);
        }
    }
}
