//! One trial: its outcome, links to its notable turns, and its transcript.

use axum::extract::State;
use evalq_backends::store::{RunRow, Seek};
use evalq_core::calls::turns;
use evalq_core::checkpoint::Files;
use evalq_core::diagnostics::excerpt;
use evalq_core::events::{Event, request_at};
use evalq_core::threads::ThreadKind;
use evalq_core::transcript::Message;
use evalq_core::trial::{TrialNumber, TrialRecord, TrialState};
use maud::{Markup, html};
use serde::Deserialize;

use super::filter::Selection;
use super::layout::{Page, fact, pager};
use super::messages::{self, View};
use super::steps::{Step, steps};
use super::words::{self, visible};
use super::{ErrorPage, PageQuery, forks};
use crate::Coordinator;
use crate::error::{Error, Result};
use crate::people::Caller;

/// A turn may hold 16 KiB of output for each call, and a browser is slow to lay out many megabytes.
const TURNS_PER_PART: usize = 100;
const HIGHLIGHTS_SHOWN: usize = 100;
const FORKS_SHOWN: usize = 100;

#[derive(Deserialize)]
pub struct Place {
    /// The trial's number. Without it, the first trial that the filter finds.
    n: Option<u32>,
    /// Of that first trial's sample, in its place.
    epoch: Option<u32>,
    /// Of a long transcript, from 0.
    part: Option<usize>,
    /// In place of `part`, a turn that it must hold, as `fork` counts them.
    #[serde(default)]
    turn: usize,
}

/// A trial as the pages show it.
pub struct TrialView {
    pub trial: TrialRecord,
    view: View,
    forks: Vec<RunRow>,
}

impl TrialView {
    pub async fn read(
        coordinator: &Coordinator,
        run: &RunRow,
        number: TrialNumber,
        prefix: &'static str,
    ) -> Result<Self> {
        let store = &coordinator.store;
        let (latest, forks) =
            tokio::try_join!(store.latest(run, number), store.forks_of(&run.id, number, FORKS_SHOWN))?;
        let (mut trial, log) = latest.ok_or_else(|| no_such_trial(run))?;
        if trial.messages.is_empty() {
            trial.messages = last_conversation(&log).unwrap_or_else(|| trial.input.messages());
        }
        let speaker = if words::is_replay(run.header.model.as_deref()) { "Recording" } else { "Assistant" };
        let offers = forks::offers(run.header.generated_in.as_ref().unwrap_or(&run.id), &trial, &log, &forks);
        Ok(Self { trial, view: View { speaker, prefix, forks: offers }, forks })
    }

    pub fn is_unfinished(&self) -> bool {
        matches!(self.trial.state, TrialState::Pending | TrialState::Running)
    }

    pub fn title(&self, run: &RunRow) -> Markup {
        html! {
            "Sample " (words::excerpt(&self.trial.sample_id))
            @if run.epochs > 1 { span.muted { " epoch " (self.trial.epoch) } }
        }
    }

    /// `address` is that of its page.
    pub fn transcript(&self, part: usize, address: &str) -> Markup {
        html! {
            (transcript(&self.view, &steps(&self.trial.messages, &self.trial.threads), part, address))
            @if self.is_unfinished() { p.notice { "This trial has not finished. Its turns appear here as they come." } }
        }
    }
}

pub fn no_such_trial(run: &RunRow) -> Error {
    Error::NotFound(format!("run {} has no such trial", run.id))
}

/// An Inspect task hands over its transcript only at the end. Until then there is what it last asked, and the reply.
fn last_conversation(log: &[Event]) -> Option<Vec<Message>> {
    let last = turns(log).last()?;
    let mut request = request_at(log, last.position, &Default::default())?;
    let asked: Vec<Message> = serde_json::from_value(request["messages"].take()).ok()?;
    Some(asked.into_iter().chain([Message::Assistant(last.reply.clone())]).collect())
}

pub async fn page(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    selection: PageQuery<Selection>,
    place: PageQuery<Place>,
) -> Result<Page, ErrorPage> {
    let (selection, place) = (selection?.0, place?.0);
    let run = coordinator.find_for(&caller, &selection.run).await?;
    let selection = Selection { run: run.id.0.clone(), ..selection };
    let nearest = async |seek| {
        let found = selection.find(&coordinator.store, &run, seek, 1).await?;
        Ok::<_, Error>(found.lines.first().map(|(line, _)| line.row.trial))
    };
    let number = match (place.n, place.epoch) {
        (Some(number), _) => TrialNumber::from(number),
        (None, Some(epoch)) => coordinator.trial_of(&run, &selection.sample, epoch).await?,
        (None, None) => nearest(Seek::After(-1)).await?.ok_or_else(|| no_such_trial(&run))?,
    };
    let shown = TrialView::read(&coordinator, &run, number, "").await?;
    let (previous, next) = tokio::try_join!(nearest(Seek::Before(number)), nearest(Seek::After(number)))?;
    let [previous, next] = [previous, next].map(|trial| trial.map(|trial| selection.trial_address(trial)));

    let (trial, address) = (&shown.trial, selection.trial_address(number));
    let turn = shown.view.forks.iter().find(|(_, (number, _))| *number == place.turn).map_or(0, |(turn, _)| *turn);
    let part = place.part.unwrap_or(turn.saturating_sub(1) / TURNS_PER_PART);
    let has_files = matches!(coordinator.store.checkpoint(&run, number).await?.1.files, Files::Saved { .. });
    let body = html! {
        .title {
            div {
                h1 { (shown.title(&run)) }
                p.muted {
                    a href=(selection.table_address()) {
                        (run.header.name) @if selection.is_filtered() { " (filtered)" }
                    }
                    " · " (words::model(run.header.model.as_deref()))
                }
            }
            .actions {
                (raw_switch())
                a.button href={ "pair?a=" (run.id) "&n=" (number) } { "Side by side" }
                span #files data-live {
                    @if has_files { a.button href={ "files?run=" (run.id) "&n=" (number) } { "Files" } }
                }
                (pager(("Previous", previous), ("Next", next)))
            }
        }
        @if let Some(point) = &run.header.forked_from { (forks::source(point)) }
        #trial.reading data-live {
            aside {
                (outcome(trial)) (highlights(&steps(&trial.messages, &trial.threads), &address))
                @if !shown.forks.is_empty() {
                    nav.card.highlights aria-label="Forks" {
                        h3 { "Forks" }
                        @for fork in &shown.forks {
                            p { span { "Turn " (fork.header.forked_from.as_ref().map_or(0, |it| it.turn)) ": " (forks::link(fork)) } }
                        }
                    }
                }
            }
            div { (shown.transcript(part, &address)) }
        }
    };
    Ok(Page::new(format!("Sample {} of {}", excerpt(&trial.sample_id), run.header.name), body)
        .live(shown.is_unfinished()))
}

/// The style sheet shows one form of each text or the other by it, so it needs no script.
pub fn raw_switch() -> Markup {
    html! { label.button { input #raw type="checkbox" aria-keyshortcuts="r"; "Raw text" kbd { "r" } } }
}

fn part_of(step: &Step) -> usize {
    step.turn.saturating_sub(1) / TURNS_PER_PART
}

pub fn outcome(trial: &TrialRecord) -> Markup {
    let outcome = &trial.outcome;
    let turns = trial.messages.iter().filter(|message| matches!(message, Message::Assistant(_))).count();
    let sub_agents = trial.threads.iter().filter(|thread| thread.kind == ThreadKind::SubAgent).count();
    let compactions: usize = trial.threads.iter().map(|thread| thread.compactions.len()).sum();
    html! {
        @if let Some(error) = &outcome.error { .notice.bad { b { "Error" } pre { (visible(error)) } } }
        @for why in trial.earlier_failures() { .notice.warn { b { "A failed attempt" } pre { (visible(why)) } } }
        @if !trial.refused.is_empty() {
            .notice.warn {
                b { "Refused connections" }
                pre { @for refusal in &trial.refused { (visible(&refusal.to_string())) "\n" } }
            }
        }
        section.card {
            @for (name, score) in &outcome.scores {
                .verdict {
                    h2 { span { (name) } (words::score(score.value)) }
                    @if let Some(answer) = &score.answer { p { span.muted { "Answer read: " } (visible(answer)) } }
                    @if let Some(why) = score.explanation.as_ref().filter(|why| !why.trim().is_empty()) {
                        pre { (visible(why)) }
                    }
                }
            }
            @for target in trial.target.all().iter().filter(|target| !target.is_empty()) {
                .verdict { h3 { "Target" } pre { (visible(target)) } }
            }
            dl.facts {
                (fact("State", words::state(trial.state)))
                @if let Some(ended_by) = outcome.ended_by { (fact("Ended by", ended_by.as_str())) }
                @if let Some(group) = &trial.group { (fact("Group", words::excerpt(group))) }
                (fact("Turns", words::count(turns as u64)))
                @if sub_agents > 0 { (fact("Sub-agents", sub_agents)) }
                @if compactions > 0 { (fact("Compactions", compactions)) }
                (fact("Attempts", trial.attempts))
                @if outcome.ended_by.is_some() || outcome.error.is_some() {
                    (fact("Time", words::duration(outcome.seconds)))
                    (fact("Tokens", words::tokens(&outcome.usage)))
                }
                @if outcome.waited >= 1.0 { (fact("Waited", words::duration(outcome.waited))) }
                @if outcome.usage.cost.is_some() { (fact("Cost", words::number(outcome.usage.cost))) }
            }
        }
    }
}

/// Links to the turns that were flagged, blocked, scored or in error, in every part.
fn highlights(steps: &[Step], address: &str) -> Markup {
    let results = steps.iter().flat_map(|step| step.results.iter().map(move |result| (step, *result)));
    let mut notable: Vec<_> = results.filter(|(_, result)| messages::is_notable(result)).collect();
    let left_out = notable.len().saturating_sub(HIGHLIGHTS_SHOWN);
    // Where there are too many, plain errors give way first.
    notable.sort_by_key(|(_, result)| !messages::is_alarming(result));
    notable.truncate(HIGHLIGHTS_SHOWN);
    notable.sort_by_key(|(step, _)| step.turn);
    html! {
        @if !notable.is_empty() {
            nav.card.highlights aria-label="Worth a look" {
                h3 { "Worth a look" }
                @for (step, result) in notable {
                    p {
                        a href={ (address) "&part=" (part_of(step)) "#turn-" (step.turn) } { "Turn " (step.turn) } (messages::marks(result))
                    }
                }
                @if left_out > 0 { p.muted { "and " (left_out) " more" } }
            }
        }
    }
}

fn transcript(view: &View, steps: &[Step], part: usize, address: &str) -> Markup {
    let (turns, last_part) =
        steps.iter().max_by_key(|step| step.turn).map_or((0, 0), |last| (last.turn, part_of(last)));
    let part = part.min(last_part);
    let parts = html! {
        @if last_part > 0 {
            nav.parts aria-label="Parts of the transcript" {
                span.muted { "Turns" }
                @for other in 0..=last_part {
                    a.button href={ (address) "&part=" (other) } aria-current=[(other == part).then_some("page")] {
                        (other * TURNS_PER_PART + 1) "–" (turns.min((other + 1) * TURNS_PER_PART))
                    }
                }
            }
        }
    };
    html! {
        (parts)
        (messages::render(&Vec::from_iter(steps.iter().filter(|step| part_of(step) == part)), view))
        (parts)
    }
}
