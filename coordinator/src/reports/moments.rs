//! A running mean with its standard error, plain or clustered, that stays finite for any finite values.

use indexmap::IndexMap;

use super::distributions::t_critical;

/// Past this size, sums and squares are kept multiplied by `SHRINK`, so that they cannot overflow.
const HUGE: f64 = 1e120;
/// 2⁻⁶⁰⁰. A power of two changes no digits.
const SHRINK: f64 = f64::from_bits((1023 - 600) << 52);

/// JSON has no infinity.
pub fn saturate(value: f64) -> f64 {
    value.clamp(f64::MIN, f64::MAX)
}

/// A hash of a cluster's name.
pub type Cluster = u64;

#[derive(Clone, Debug, Default)]
pub struct Moments {
    count: u64,
    lowest: f64,
    highest: f64,
    /// `sum` counts in units of 1/`parts`, in which a pass rate over that many epochs is whole and so adds exactly.
    parts: f64,
    /// What `sum` and `centre` are multiplied by, and `squares` twice.
    scale: f64,
    sum: f64,
    /// Welford's running mean, and the sum of squared distances from it.
    centre: f64,
    squares: f64,
    /// The size and mean of each.
    clusters: IndexMap<Cluster, (f64, f64)>,
}

/// The uncertainty of a mean.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub stderr: f64,
    pub freedom: f64,
}

impl Spread {
    /// Of the plain mean of independent estimates, with Welch and Satterthwaite's degrees of freedom.
    pub fn of_mean(parts: &[Self]) -> Self {
        let stderr = parts.iter().fold(0.0, |sum: f64, part| sum.hypot(part.stderr / parts.len() as f64));
        let share = |part: &Self| (part.stderr / parts.len() as f64 / stderr).powi(4) / part.freedom;
        Self { stderr, freedom: if stderr > 0.0 { 1.0 / parts.iter().map(share).sum::<f64>() } else { 1.0 } }
    }

    /// Student's 95% interval.
    pub fn around(self, mean: f64) -> [f64; 2] {
        let half = t_critical(self.freedom) * self.stderr;
        [mean - half, mean + half].map(saturate)
    }
}

impl Moments {
    /// For values that are each a mean of `parts` scores.
    pub fn new(parts: u32) -> Self {
        Self { lowest: f64::MAX, highest: f64::MIN, parts: f64::from(parts.max(1)), scale: 1.0, ..Self::default() }
    }

    /// Either every value has a cluster, or none has.
    pub fn add(&mut self, value: f64, cluster: Option<Cluster>) {
        if value.abs() * self.scale > HUGE && self.scale != SHRINK {
            self.scale = SHRINK;
            self.sum *= SHRINK;
            self.centre *= SHRINK;
            self.squares = self.squares * SHRINK * SHRINK;
        }
        self.count += 1;
        self.lowest = self.lowest.min(value);
        self.highest = self.highest.max(value);

        let scaled = value * self.scale;
        let units = scaled * self.parts;
        self.sum += if units.round() / self.parts == scaled { units.round() } else { units };
        let step = scaled - self.centre;
        self.centre += step / self.count as f64;
        self.squares += step * (scaled - self.centre);

        if let Some(cluster) = cluster {
            let (size, mean) = self.clusters.entry(cluster).or_default();
            *size += 1.0;
            *mean = saturate(*mean + (value / *size - *mean / *size));
        }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// The number of scores behind the values, at most.
    pub fn scores(&self) -> f64 {
        self.count as f64 * self.parts
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count > 0).then(|| (self.sum / self.scores() / self.scale).max(self.lowest).min(self.highest))
    }

    pub fn within_unit_range(&self) -> bool {
        self.lowest >= 0.0 && self.highest <= 1.0
    }

    /// The number of independent things seen: clusters where there are any, else values.
    pub fn units(&self) -> u64 {
        if self.clusters.is_empty() { self.count } else { self.clusters.len() as u64 }
    }

    /// What `units` is worth when a few large clusters hold most of the values (Kish's effective size).
    pub fn effective_units(&self) -> f64 {
        let count = self.count as f64;
        let squared_sizes: f64 = self.clusters.values().map(|(size, _)| size * size).sum();
        if self.clusters.is_empty() { count } else { count * count / squared_sizes }
    }

    /// `None` with fewer than two units, which say nothing about spread.
    pub fn spread(&self) -> Option<Spread> {
        let (count, units) = (self.count as f64, self.units() as f64);
        let squares = if self.clusters.is_empty() {
            self.squares
        } else {
            self.clusters.values().map(|(size, mean)| (size * (mean * self.scale - self.centre)).powi(2)).sum()
        };
        let freedom = units - 1.0;
        (freedom > 0.0).then(|| {
            let stderr = (squares * units / freedom).sqrt() / count / self.scale;
            Spread { stderr: saturate(stderr), freedom }
        })
    }
}
