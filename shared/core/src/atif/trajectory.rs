//! One trial as a trajectory. Every conversation but the agent's own is a trajectory inside it.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::agent;
use super::format::{Agent, Trajectory, VERSION, extra};
use super::steps::{Images, Steps};
use crate::calls::agent_calls;
use crate::events::Event;
use crate::plan::{Plan, SolverSpec};
use crate::sample::TaskState;
use crate::threads::{Thread, ThreadKind};
use crate::transcript::Message;
use crate::trial::{LoggedTrial, Outcome, TrialRecord, TrialState};

#[derive(Default)]
struct Conversation {
    steps: Steps,
    tools: Vec<Value>,
    kind: ThreadKind,
    /// Where it may not be the model under test.
    model: Option<String>,
}

/// The root's `extra` is left to the caller.
pub fn of(plan: &Plan, id: &str, trial: &LoggedTrial) -> serde_json::Result<(Trajectory, Images)> {
    let LoggedTrial { record, events } = trial;
    let id_of = |place: usize| if place == 0 { id.to_owned() } else { format!("{id}.{place}") };
    let mut conversations = transcript(plan, trial, id_of)?;
    conversations.extend(other_calls(record, events)?);

    let (agent, mut images) = (agent::of(plan, &record.sample_id), Images::new());
    let trajectories = conversations.into_iter().enumerate().map(|(place, mut own)| {
        images.append(&mut own.steps.images);
        let model_name = own.model.or(agent.model_name.clone());
        Trajectory {
            schema_version: VERSION,
            session_id: id.into(),
            trajectory_id: id_of(place),
            agent: Agent { tool_definitions: own.tools, model_name, ..agent.clone() },
            final_metrics: own.steps.totals(if place == 0 { record.outcome.usage } else { own.steps.usage }),
            steps: own.steps.steps,
            extra: extra(json!({"kind": (place > 0).then_some(own.kind)})),
            subagent_trajectories: Vec::new(),
        }
    });
    let mut trajectories = Vec::from_iter(trajectories);
    let subagent_trajectories = trajectories.split_off(1);
    Ok((Trajectory { subagent_trajectories, ..trajectories.swap_remove(0) }, images))
}

/// Of a trial that is still running, from the start of the step that it is in, if it has steps.
pub fn of_last_step(plan: &Plan, state: &TaskState, mut log: Vec<Event>) -> serde_json::Result<(Trajectory, Images)> {
    log.drain(..log.iter().rposition(|event| matches!(event, Event::Step { .. })).unwrap_or_default());
    let mut outcome = Outcome::default();
    state.messages.iter().filter_map(|message| message.as_reply()?.usage).for_each(|usage| outcome.usage += usage);
    let record = TrialRecord {
        sample_id: state.sample_id.clone(),
        epoch: state.epoch,
        state: TrialState::Running,
        attempts: 1,
        failed_attempts: Vec::new(),
        outcome,
        input: state.input.clone(),
        target: state.target.clone(),
        group: None,
        messages: Vec::new(),
        threads: Vec::new(),
        other_replies: Vec::new(),
        refused: Vec::new(),
        diverged: Vec::new(),
        run: Default::default(),
        model: None,
        params: Default::default(),
        row: Default::default(),
    };
    of(plan, &format!("{}-{}", state.sample_id, state.epoch), &LoggedTrial::new(record, log))
}

/// The first is the agent's own, and no conversation is empty.
fn transcript(
    plan: &Plan,
    LoggedTrial { record, events }: &LoggedTrial,
    id_of: impl Fn(usize) -> String,
) -> serde_json::Result<Vec<Conversation>> {
    let whole = [Thread { messages: (0..record.messages.len()).collect(), ..Thread::default() }];
    let threads = if record.threads.is_empty() { &whole[..] } else { &record.threads };
    let tools = |thread: &Thread| agent::tools(events, (!record.threads.is_empty()).then_some(thread.id));
    let own_threads = threads.iter().filter(|thread| thread.kind == ThreadKind::Agent);
    let mut conversations =
        vec![Conversation { tools: own_threads.clone().next().map(tools).unwrap_or_default(), ..Default::default() }];
    // No model was asked, as under the oracle, or after an early error.
    let is_prompt = |position: &usize| matches!(record.messages[*position], Message::User { .. });
    if !own_threads.flat_map(|thread| &thread.messages).any(is_prompt) {
        record.input.messages().iter().try_for_each(|message| conversations[0].steps.add(message, true))?;
    }

    // Examples in the input, and the history that an agent was started with, are not the model's work.
    let is_agent = matches!(plan.task(&record.sample_id).solver, SolverSpec::Agent(_));
    let given = if is_agent { usize::MAX } else { record.input.count() + usize::from(plan.system.is_some()) };
    let (mut replies, mut started, mut has_begun) = (HashMap::new(), Vec::new(), false);
    for thread in threads {
        let mut place = 0;
        if thread.kind != ThreadKind::Agent {
            place = conversations.len();
            conversations.push(Conversation { tools: tools(thread), kind: thread.kind, ..Default::default() });
            started.extend(thread.caller.map(|caller| (caller, id_of(place))));
        } else if std::mem::replace(&mut has_begun, true) {
            conversations[0].steps.add_boundary("reset", "The agent starts a new conversation.");
        }
        let steps = &mut conversations[place].steps;
        for &position in &thread.messages {
            if thread.compactions.contains(&position) {
                steps.add_boundary("compaction", "The agent has shortened its history.");
            }
            let message = &record.messages[position];
            replies.extend(message.as_reply().map(|_| (position, (place, steps.steps.len()))));
            steps.add(message, position < given && message.as_reply().is_some_and(|reply| reply.usage.is_none()))?;
        }
    }
    for (caller, id) in started {
        if let Some(&(place, step)) = replies.get(&caller.message) {
            conversations[place].steps.add_subagent(step, caller.call, id);
        }
    }
    Ok(conversations)
}

/// The calls that the transcript does not show. One that goes on from the last one joins its conversation.
fn other_calls(record: &TrialRecord, events: &[Event]) -> serde_json::Result<Vec<Conversation>> {
    let (mut conversations, mut so_far) = (Vec::<Conversation>::new(), Vec::<Message>::new());
    let mut requests = HashMap::<u32, String>::new();
    for (call, reply) in agent_calls(&record.messages, events) {
        let request = requests.entry(call.thread).or_default();
        if let Some(edit) = &call.request {
            *request = edit.apply(request).unwrap_or_default();
        }
        let Some(reply) = reply else { continue };
        let request: Value = serde_json::from_str(request).unwrap_or_default();
        // A command-line agent's request is in the form of its API, and its messages are in the transcript.
        let asked = request.get("generate").and_then(|_| serde_json::from_value(request["messages"].clone()).ok());
        let asked: Vec<Message> = asked.unwrap_or_default();
        let is_alike = |(old, new): (&Message, &Message)| old.content() == new.content();
        if so_far.is_empty() || so_far.len() > asked.len() || !so_far.iter().zip(&asked).all(is_alike) {
            let (tools, model) = (agent::tools_in(&request), Some(call.model.clone()));
            conversations.push(Conversation { steps: Steps::default(), tools, kind: ThreadKind::Side, model });
            so_far.clear();
        }
        let reply = Message::Assistant(reply.clone());
        if let Some(Conversation { steps, .. }) = conversations.last_mut() {
            asked[so_far.len()..].iter().try_for_each(|message| steps.add(message, true))?;
            steps.add(&reply, false)?;
        }
        so_far = asked;
        so_far.push(reply);
    }
    Ok(conversations)
}
