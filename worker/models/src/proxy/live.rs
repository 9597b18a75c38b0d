//! Passes on the start of a reply while the model writes it, in the agent's API and without the provider's key.
//!
//! It stops for good at the first doubt. The rest then comes from the whole response, by way of the writer.
//!
//! Only reasoning and the first text are streamed, because agents keep closed blocks and run tool calls at once, so a
//! broken stream would change their history.

use evalq_core::transcript::Reply;
use parking_lot::Mutex;
use serde_json::Value;

use crate::json::is_blank;
use crate::providers::{Channel, Envelope, Fragment, Listener, Provider, opens_with_reasoning};
use crate::redact::Redactor;

/// A text may end in this much of a secret, such as `sk-`, and still be sent. Else most words would have to wait.
const HARMLESS_BYTES: usize = 3;

/// Takes events in the agent's API. False when it wants no more.
pub type Sink<'a> = &'a (dyn Fn(Value) -> bool + Sync);

pub struct Live<'a> {
    server: &'static dyn Provider,
    redactor: &'a Redactor,
    sink: Sink<'a>,
    /// `None` once it has stopped.
    state: Mutex<Option<State<'a>>>,
}

#[derive(Default)]
struct State<'a> {
    translator: Option<Translator<'a>>,
    has_begun: bool,
    /// The place of the first text.
    text: Option<String>,
    /// The end of what was written, if a secret starts so, and the events that wait until that is settled.
    secret_start: String,
    held: Vec<Value>,
}

impl<'a> Live<'a> {
    /// `to` is the agent's API, if it is not the server's.
    pub fn new(
        server: &'static dyn Provider,
        to: Option<(&'static dyn Provider, &'a Envelope<'a>)>,
        redactor: &'a Redactor,
        sink: Sink<'a>,
    ) -> Self {
        let translator = to.map(|(agent, envelope)| {
            let (reply, written, last) = Default::default();
            Translator { agent, envelope, reply, written, last }
        });
        Self { server, redactor, sink, state: Mutex::new(Some(State { translator, ..State::default() })) }
    }

    fn pass_on(&self, state: &mut State, event: &Value) -> Option<()> {
        for mut event in self.server.live(event, !state.has_begun)? {
            state.has_begun = true;
            let (fragment, place) = (self.server.fragment(&event), self.server.place(&event));
            if state.text.as_ref().is_some_and(|text| *text != place) || self.redactor.value(&mut event) {
                return None;
            }
            if let Some(fragment) = fragment {
                state.text = (fragment.channel == Channel::Text).then_some(place);
                let mut end = std::mem::take(&mut state.secret_start) + fragment.text(&event);
                if self.redactor.text(&mut end) {
                    return None;
                }
                state.secret_start = self.redactor.unfinished(&end).into();
            }
            match &mut state.translator {
                Some(translator) => state.held.extend(translator.translate(self.server, &event)?),
                None => state.held.push(event),
            }
            if state.secret_start.len() <= HARMLESS_BYTES {
                state.held.drain(..).all(self.sink).then_some(())?;
            }
        }
        Some(())
    }
}

impl Listener for Live<'_> {
    fn event(&self, event: &Value) {
        self.state.lock().take_if(|state| self.pass_on(state, event).is_none());
    }

    fn end(&self) {
        self.state.lock().take_if(|state| state.has_begun);
    }
}

/// Writes the server's fragments as the agent's API would have, by taking them from a response to the reply so far.
struct Translator<'a> {
    agent: &'static dyn Provider,
    envelope: &'a Envelope<'a>,
    /// All of the reasoning, and the start of the text.
    reply: Reply,
    /// How many of that response's events have been given.
    written: usize,
    /// The last fragment that was given, and its place at the server.
    last: Option<(Fragment, Value, String)>,
}

impl Translator<'_> {
    fn translate(&mut self, server: &dyn Provider, event: &Value) -> Option<Vec<Value>> {
        // The reply will have reasoning that has not come as such: commentary, or a summary in one piece.
        let item = &event["item"];
        if item["phase"] == "commentary" || (self.reply.reasoning.is_none() && !is_blank(&item["summary"])) {
            return None;
        }
        let fragment = server.fragment(event).filter(|fragment| fragment.channel != Channel::Signature);
        let Some(fragment) = fragment.filter(|fragment| !fragment.text(event).is_empty()) else {
            return Some(if self.written == 0 { self.events_up_to(|_| true)? } else { Vec::new() });
        };
        let (channel, place, mut said) = (fragment.channel, server.place(event), fragment.text(event).to_owned());
        let last = self.last.as_mut().filter(|(last, ..)| last.channel == channel);
        if channel == Channel::Reasoning {
            if last.as_ref().is_some_and(|(.., last)| *last != place) {
                said.insert_str(0, "\n\n");
            }
            self.reply.reasoning.get_or_insert_default().push_str(&said);
        }
        if let Some((fragment, like, last_place)) = last {
            *last_place = place;
            return Some(vec![fragment.with_text(like.clone(), &said)]);
        }
        if channel == Channel::Text {
            self.reply.content.push_str(&said);
            match opens_with_reasoning(&self.reply.content) {
                None => return Some(Vec::new()),
                Some(true) => return None,
                Some(false) => {}
            }
        }
        let agent = self.agent;
        let events = self.events_up_to(|event| agent.fragment(event).is_some_and(|own| own.channel == channel))?;
        let like = events.last()?.clone();
        self.last = Some((agent.fragment(&like)?, like, place));
        Some(events)
    }

    fn events_up_to(&mut self, is_last: impl Fn(&Value) -> bool) -> Option<Vec<Value>> {
        let events = self.agent.events(&self.agent.response(&self.reply, self.envelope));
        let end = events.iter().position(is_last)? + 1;
        Some(events.get(std::mem::replace(&mut self.written, end)..end)?.to_vec())
    }
}
