//! Forks on the pages: the command for each turn, the forks that were made there, and the way back to their source.

use std::collections::{HashMap, VecDeque};

use evalq_backends::store::RunRow;
use evalq_core::calls::{identity, turns};
use evalq_core::events::Event;
use evalq_core::fork::ForkPoint;
use evalq_core::transcript::Message;
use evalq_core::trial::{RunId, TrialRecord};
use maud::{Markup, html};

use super::address;
use super::words::{self, visible};

/// What [`super::messages::View`] offers after each turn. `run` is the one in which the turns were taken.
pub fn offers(run: &RunId, trial: &TrialRecord, log: &[Event], forks: &[RunRow]) -> HashMap<usize, (usize, Markup)> {
    let mut numbers = HashMap::<_, VecDeque<_>>::new();
    (1..).zip(turns(log)).for_each(|(number, turn)| numbers.entry(identity(turn.reply)).or_default().push_back(number));
    let replies = (1..).zip(trial.messages.iter().filter_map(Message::as_reply));
    let offer = |(place, reply)| {
        let number: usize = numbers.get_mut(&identity(reply))?.pop_front()?;
        let made =
            forks.iter().filter(|fork| fork.header.forked_from.as_ref().is_some_and(|it| it.turn as usize == number));
        let offer = html! {
            @for divergence in trial.diverged.iter().filter(|it| it.turn as usize == number) {
                .notice.warn {
                    b { "This turn gave other output when it ran again." } " The files may differ from the original's."
                    .halves {
                        div { h3 { "Recorded" } pre { (visible(&divergence.recorded)) } }
                        div { h3 { "This time" } pre { (visible(&divergence.rebuilt)) } }
                    }
                }
            }
            @for fork in made { p.forked { "Forked here: " (link(fork)) } }
            details.fork id={ "fork-" (run) "-" (trial.epoch) "-" (number) } {
                summary { "Fork here" }
                @for verb in ["fork", "shell"] { pre { (command(verb, run, trial, Some(number))) } }
            }
        };
        Some((place, (number, offer)))
    };
    replies.filter_map(offer).collect()
}

/// Safe to paste into a shell, whatever the sample is called.
pub fn command(verb: &str, run: &RunId, trial: &TrialRecord, turn: Option<usize>) -> String {
    let id = visible(&trial.sample_id).replace('\n', r"\n");
    let sample = shlex::try_quote(&id).unwrap_or_default();
    let epoch = if trial.epoch > 1 { format!(" --epoch {}", trial.epoch) } else { String::new() };
    let flags = epoch + &turn.map(|turn| format!(" --turn {turn}")).unwrap_or_default();
    format!("evalq {verb} {run} {sample}{flags}")
}

pub fn link(fork: &RunRow) -> Markup {
    let first = fork.summary.as_ref().and_then(|summary| summary.scores.first());
    html! {
        a.mono href=(words::run_address(&fork.id)) { (fork.id) } " " (words::model(fork.header.model.as_deref()))
        " × " (fork.epochs)
        @if let Some((name, score)) = first { ", " (words::excerpt(name)) " " b { (words::number(score.mean)) } }
    }
}

pub fn source(ForkPoint { run, sample_id, epoch, turn }: &ForkPoint) -> Markup {
    let trial = address("trial", &(("run", run), ("sample", sample_id), ("epoch", epoch), ("turn", turn)));
    html! {
        p.notice {
            b { "A fork" } " of " a href={ (trial) "#reply-" (turn) } { "sample " (words::excerpt(sample_id)) " in run " (run) }
            ", after turn " (turn) "."
        }
    }
}
