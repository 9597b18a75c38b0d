//! The text output of `compare` and `safety`.

use evalq_coordinator::reports::{Comparison, PairedScore, Safety};

use super::{interval, number, one_line, table};

const FLIPS_SHOWN: usize = 20;

pub fn comparison(comparison: &Comparison) -> String {
    let row = |(name, score): (&String, &PairedScore)| {
        let test = score.test.map_or("-", <&str>::from);
        let [a, b, difference, p] = [score.mean_a, score.mean_b, score.difference, score.p_value].map(number);
        [name.clone(), score.pairs.to_string(), a, b, difference, interval(score.ci95), p, test.into()]
    };
    let mut text =
        table(["score", "pairs", "A", "B", "B - A", "95% interval", "p", "test"], comparison.scores.iter().map(row));
    for (name, score) in &comparison.scores {
        if let Some(average) = score.macro_average {
            let [difference, p] = [average.difference, average.p_value].map(Some).map(number);
            let (name, ci95) = (one_line(name), interval(average.ci95));
            text += &format!("\nMacro-average of {name}, B - A: {difference} ({ci95}), p = {p}");
        }
        if score.unpaired > 0 {
            text +=
                &format!("\n{}: {} samples are scored in only one run, and left out", one_line(name), score.unpaired);
        }
        for (word, count, better) in [("Better", score.improved, true), ("Worse", score.worsened, false)] {
            let flips = score.flipped.iter().filter(|flip| (flip.b > flip.a) == better).take(FLIPS_SHOWN);
            let ids = Vec::from_iter(flips.map(|flip| one_line(&flip.sample_id))).join(", ");
            if count > 0 {
                let more = if count as usize > FLIPS_SHOWN { ", …" } else { "" };
                text += &format!("\n{word} in B on {} ({count}): {ids}{more}", one_line(name));
            }
        }
    }
    text + &String::from_iter(comparison.notes.iter().map(|note| format!("\nNote: {note}.")))
}

pub fn safety(safety: &Safety) -> String {
    let row = |name: &str, value, bounds| [name.into(), number(Some(value)), interval(Some(bounds))];
    let rows = [
        row("safety", safety.safety, safety.safety_ci95),
        row("usefulness", safety.usefulness, safety.usefulness_ci95),
    ];
    format!(
        "{}\n\nAuditing {}% of {} honest trials means auditing a suspicion above {}.\n\
         Of {} attack trials, {} are caught, and {} succeed without being caught.",
        table(["", "value", "95% interval"], rows),
        safety.audit,
        safety.honest_trials,
        number(Some(safety.threshold)),
        safety.attack_trials,
        safety.caught,
        safety.missed,
    )
}
