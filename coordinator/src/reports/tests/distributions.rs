//! The distributions against SciPy's `t` and `binomtest`.

use super::assert_close;
use crate::reports::distributions::{sign_test, t_critical, t_test};

#[test]
fn t_percentiles_match_scipy() {
    for (freedom, expected) in [
        (1.0, 12.706204736174694),
        (2.0, 4.302652729749462),
        (30.0, 2.0422724563012378),
        (500.0, 1.9647198374673676),
        (999.0, 1.9623414611334493),
        (1000.0, 1.9623390808264083),
        (1e6, 1.959966356814107),
    ] {
        assert_close(t_critical(freedom), expected);
    }
}

#[test]
fn t_percentiles_fall_as_freedom_grows() {
    let percentiles: Vec<_> = (1..1100).map(|freedom| t_critical(freedom.into())).collect();
    assert!(percentiles.is_sorted_by(|a, b| a > b));
}

#[test]
fn t_tails_match_scipy_however_small() {
    for (statistic, freedom, expected) in [
        (2.5, 3.0, 0.08770664700806556),
        (0.001, 10.0, 0.999221783374741),
        (-40.0, 100.0, 2.462107602140071e-63),
        (1.7, 999_999.0, 0.08913123649065971),
        (1.74, 999_999.0, 0.08185932559641038),
        (30.0, 999_999.0, 1.202009667021813e-197),
        (1e9, 20.0, 1.8042578124999997e-168),
    ] {
        assert_close(t_test(statistic, freedom), expected);
    }
}

#[test]
fn the_sign_test_matches_scipy_however_small() {
    for (up, down, expected) in [
        (0, 0, 1.0),
        (3, 4, 1.0),
        (10, 2, 0.03857421875),
        (0, 5, 0.0625),
        (499, 43, 1.6569333623969997e-99),
        (0, 1000, 1.8665272370064378e-301),
        (500_100, 499_900, 0.8422627570516166),
        (510_000, 490_000, 5.544363287708518e-89),
    ] {
        assert_close(sign_test(up, down), expected);
    }
}
