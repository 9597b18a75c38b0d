//! Pairs a log's model calls with their replies. A reply is in the transcript, or else in its call's event, as when a
//! solver asks with messages of its own.

use std::cell::LazyCell;
use std::collections::HashSet;

use crate::events::{Event, ModelCall, Role};
use crate::transcript::{Message, Reply};

/// A model call that got a reply.
#[derive(Clone, Copy)]
pub struct Answered<'a> {
    /// Of the call, in the log.
    pub position: usize,
    pub call: &'a ModelCall,
    pub reply: &'a Reply,
}

/// In the order of the log.
pub fn answered(events: &[Event]) -> impl Iterator<Item = Answered<'_>> {
    events.iter().enumerate().filter_map(|(position, event)| {
        let Event::ModelCall(call) = event else { return None };
        let later = events[position + 1..].iter().take_while(|event| !matches!(event, Event::ModelCall(_)));
        let messages = later.filter_map(|event| if let Event::Message(message) = event { Some(message) } else { None });
        Some(Answered { position, call, reply: reply_to(call, messages)? })
    })
}

/// `later` gives the messages between this call and the next. A call that failed has no reply.
pub fn reply_to<'a>(call: &'a ModelCall, later: impl Iterator<Item = &'a Message>) -> Option<&'a Reply> {
    if call.error.is_some() {
        return None;
    }
    // The history that an agent sends may stand before the reply. Those turns took no time.
    call.reply.as_ref().or_else(|| later.filter_map(Message::as_reply).find(|reply| reply.seconds.is_some()))
}

/// The turns of the model under test, which forks count from 1.
pub fn turns(events: &[Event]) -> impl Iterator<Item = Answered<'_>> {
    answered(events).filter(|answered| answered.call.role == Role::Agent)
}

/// Each call of the model under test, with its reply if that is not among `messages`.
pub fn agent_calls<'a>(
    messages: &'a [Message],
    events: &'a [Event],
) -> impl Iterator<Item = (&'a ModelCall, Option<&'a Reply>)> {
    let shown = LazyCell::new(|| HashSet::<_>::from_iter(messages.iter().filter_map(Message::as_reply).map(identity)));
    events.iter().filter_map(move |event| match event {
        Event::ModelCall(call) if call.role == Role::Agent => {
            Some((&**call, call.reply.as_ref().filter(|reply| !shown.contains(&identity(reply)))))
        }
        _ => None,
    })
}

/// A solver may reword a reply before it puts it in the transcript, so the text counts only where there are no ids.
pub fn identity(reply: &Reply) -> (Option<u64>, &[u32], Option<&str>) {
    (reply.seconds.map(f64::to_bits), &reply.token_ids, reply.token_ids.is_empty().then(|| reply.content.trim()))
}
