//! Small drawings in SVG. Places are attributes in per cent, since the content policy allows no inline style.

use evalq_core::report::TrialCounts;
use maud::{Markup, html};

use super::words::count;

fn percent(share: f64) -> String {
    format!("{:.2}%", if share.is_finite() { share.clamp(0.0, 1.0) * 100.0 } else { 0.0 })
}

pub fn progress(trials: &TrialCounts) -> Markup {
    let share = |count: u64| percent(count as f64 / trials.total as f64);
    let finished = trials.finished();
    html! {
        svg.progress role="img" aria-label={ (count(finished)) " of " (count(trials.total)) " trials finished" } {
            rect.running height="100%" width=(share(finished + trials.running)) {}
            rect.errored height="100%" width=(share(finished)) {}
            rect.completed height="100%" width=(share(trials.completed)) {}
        }
    }
}

pub fn bar(part: u64, whole: u64) -> Markup {
    html! { svg.bar aria-hidden="true" { rect height="100%" rx="2" width=(percent(part as f64 / whole as f64)) {} } }
}

/// The range that several error bars share.
#[derive(Clone, Copy)]
pub struct Axis {
    pub low: f64,
    pub high: f64,
}

impl Axis {
    /// Wide enough for the values, and for 0 to 1.
    pub fn covering(values: impl IntoIterator<Item = f64>) -> Self {
        let widen = |axis: Self, value: f64| Self { low: axis.low.min(value), high: axis.high.max(value) };
        values.into_iter().fold(Self { low: 0.0, high: 1.0 }, widen)
    }

    /// With 0 in the middle.
    pub fn around_zero(values: impl IntoIterator<Item = f64>) -> Self {
        let reach = values.into_iter().fold(f64::MIN_POSITIVE, |reach, value| reach.max(1.2 * value.abs()));
        Self { low: -reach, high: reach }
    }

    /// A point and its interval. The numbers always stand beside it, so it is hidden from screen readers.
    pub fn error_bar(self, point: Option<f64>, interval: Option<[f64; 2]>) -> Markup {
        let x = |value: f64| percent((value - self.low) / (self.high - self.low));
        html! {
            svg.interval aria-hidden="true" {
                line.axis x1="0" x2="100%" y1="50%" y2="50%" {}
                @for tick in [self.low, 0.0, self.high] { line.axis x1=(x(tick)) x2=(x(tick)) y1="20%" y2="80%" {} }
                @if let Some([low, high]) = interval {
                    line x1=(x(low)) x2=(x(high)) y1="50%" y2="50%" {}
                    @for end in [low, high] { line x1=(x(end)) x2=(x(end)) y1="15%" y2="85%" {} }
                }
                @if let Some(point) = point { circle cx=(x(point)) cy="50%" r="3.5" {} }
            }
        }
    }
}
