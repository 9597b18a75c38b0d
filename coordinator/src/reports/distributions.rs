//! The tail probabilities and intervals that summaries and comparisons are built from.

use std::f64::consts::LN_2;

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::function::factorial::ln_binomial;

/// The normal distribution's 97.5th percentile.
pub const Z: f64 = 1.959_963_984_540_054;

/// Wilson's 95% interval for a rate seen in `n` independent tries. `n` need not be whole.
pub fn wilson(rate: f64, n: f64) -> [f64; 2] {
    let prior = Z * Z / n;
    let centre = (rate + prior / 2.0) / (1.0 + prior);
    let half = Z * (rate * (1.0 - rate) / n + prior / (4.0 * n)).sqrt() / (1.0 + prior);
    // Rounding must not push the rate outside, least of all at 0 and 1.
    [(centre - half).min(rate).max(0.0), (centre + half).max(rate).min(1.0)]
}

/// The 97.5th percentile of Student's t.
pub fn t_critical(freedom: f64) -> f64 {
    match StudentsT::new(0.0, 1.0, freedom) {
        Ok(t) if freedom < 1000.0 => t.inverse_cdf(0.975),
        // The library's search loses digits as the freedom grows, just where Fisher's expansion gains them.
        _ => {
            let first = (Z.powi(3) + Z) / 4.0;
            let second = (5.0 * Z.powi(5) + 16.0 * Z.powi(3) + 3.0 * Z) / 96.0;
            let third = (3.0 * Z.powi(7) + 19.0 * Z.powi(5) + 17.0 * Z.powi(3) - 15.0 * Z) / 384.0;
            Z + (first + (second + third / freedom) / freedom) / freedom
        }
    }
}

/// The two-sided p-value of a t statistic.
pub fn t_test(statistic: f64, freedom: f64) -> f64 {
    StudentsT::new(0.0, 1.0, freedom).map_or(1.0, |t| (2.0 * t.sf(statistic.abs())).min(1.0))
}

/// The exact two-sided p-value of so uneven a split of fair coin tosses. Over discordant pairs, it is McNemar's test.
pub fn sign_test(up: u64, down: u64) -> f64 {
    if up.abs_diff(down) <= 1 {
        return 1.0;
    }
    let (tosses, fewer) = (up + down, up.min(down));
    // The tail is summed as a multiple of its largest term, so that nothing underflows before the result does.
    let (mut term, mut tail) = (1.0, 1.0);
    for heads in (1..=fewer).rev() {
        term *= heads as f64 / (tosses - heads + 1) as f64;
        tail += term;
        if term < f64::EPSILON {
            break;
        }
    }
    (ln_binomial(tosses, fewer) + f64::ln(tail) - (tosses - 1) as f64 * LN_2).exp().min(1.0)
}

/// Agresti and Min's 95% interval for a difference of paired rates: Wald's, with half a pair added to each cell.
pub fn paired_rates(up: u64, down: u64, pairs: u64) -> [f64; 2] {
    let (net, n) = (up as f64 - down as f64, pairs as f64 + 2.0);
    let half = Z * ((up + down + 1) as f64 - net * net / n).sqrt();
    [((net - half) / n).max(-1.0), ((net + half) / n).min(1.0)]
}
