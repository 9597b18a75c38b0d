//! Statistics over a run's scores: its summary, a comparison with another run, the `require` gate and safety.
//!
//! Everything here is pure. Rows come in trial order, so the epochs of one sample are adjacent.

mod columns;
mod compare;
mod distributions;
mod epochs;
pub mod grid;
mod histogram;
mod moments;
mod require;
mod safety;
mod sample_scores;
mod tally;
#[cfg(test)]
mod tests;

pub use self::compare::{
    Comparison, Flip, PairedMacroAverage, PairedScore, PairedTest, SIGNIFICANT, changed_samples, compare,
};
pub use self::require::missed;
pub use self::safety::{Safety, SafetyOptions, safety};
pub use self::sample_scores::{SampleCollector, SampleScores};
pub use self::tally::Tally;
