//! Makes one transcript of the requests of a command-line agent, and sorts it into threads.

use evalq_core::events::{Event, ModelCall};
use evalq_core::threads::ThreadKind;
use evalq_core::transcript::{Message, Reply};

use super::thread::{Sent, Thread, identity};
use crate::context::TrialContext;
use crate::models::AgentRequest;

/// What has passed between the agent and the model.
pub struct Dialogue {
    /// The number of the first thread. Those before it are of earlier runs in the same trial.
    first: u32,
    threads: Vec<Thread>,
    /// The thread that the log is in, and the kind that it gives each thread.
    current: Option<usize>,
    logged: Vec<Option<ThreadKind>>,
    /// The replies that could be the output: each one's thread, and its position in the transcript.
    answers: Vec<(usize, usize)>,
}

impl Dialogue {
    pub fn new(first: u32) -> Self {
        let is_first = first == 0;
        let logged = vec![is_first.then_some(ThreadKind::Agent)];
        Self { first, threads: Vec::new(), current: is_first.then_some(0), logged, answers: Vec::new() }
    }

    pub fn kind(&self, thread: u32) -> ThreadKind {
        self.threads[(thread - self.first) as usize].kind
    }

    /// Tells the agent's own requests from those on the side, such as one that the model's command makes.
    pub fn is_agents(&self, thread: u32, messages: &[Message]) -> bool {
        self.threads.iter().position(|thread| thread.has_tools) == Some((thread - self.first) as usize)
            || messages.iter().map(identity).any(|id| self.threads.iter().any(|thread| thread.has_seen(id)))
    }

    /// Finds a request's thread, and gives its turns back what only their provider can read.
    pub fn place(&mut self, request: &mut AgentRequest, transcript: &[Message], is_busy: impl Fn(u32) -> bool) -> u32 {
        let sent = Sent::new(request);
        let is_free = |at: usize| !is_busy(self.first + at as u32);
        let all = || self.threads.iter().enumerate();
        let fits = all().filter_map(|(at, thread)| Some((thread.fit(&sent)?, is_free(at), at)));
        let takes = |thread: &Thread| thread.starts_over_in(&sent, transcript) || thread.is_retried_in(&sent);
        let found =
            fits.max().map(|(.., at)| at).or_else(|| all().rposition(|(at, thread)| takes(thread) && is_free(at)));
        let at = found.unwrap_or_else(|| self.begin(&sent, transcript));
        if sent.last_turn.is_some() {
            // Whatever began while its tool ran was that tool's doing.
            let nested = self.threads.iter_mut().filter(|other| other.began_within == Some(at));
            nested.for_each(|other| other.kind = ThreadKind::SubAgent);
        }
        for message in request.messages.iter_mut().filter(|message| message.as_reply().is_some()) {
            // A sub-agent may have its caller's history, but another thread's ids may also just be the same.
            let is_same = |reply: &&Reply| message.as_reply().is_some_and(|turn| turn.tool_calls == reply.tool_calls);
            let elsewhere =
                || self.threads.iter().find_map(|other| other.original(message, transcript).filter(is_same));
            let original = self.threads[at].original(message, transcript).or_else(elsewhere);
            if let (Some(original), Message::Assistant(turn)) = (original, message) {
                turn.raw.clone_from(&original.raw);
            }
        }
        self.first + at as u32
    }

    fn begin(&mut self, sent: &Sent, transcript: &[Message]) -> usize {
        let mut thread = Thread::new(sent);
        if thread.has_tools {
            self.threads.iter_mut().filter(|other| !other.has_tools).for_each(|other| other.kind = ThreadKind::Side);
            thread.caller = sent.caller(transcript);
            thread.began_within = self.threads.iter().position(|other| other.awaits_tools(transcript));
            if thread.caller.is_some() || sent.request.origin.is_sub_agent {
                thread.kind = ThreadKind::SubAgent;
            }
        } else if self.threads.iter().any(|other| other.has_tools) {
            thread.kind = ThreadKind::Side;
        }
        self.threads.push(thread);
        self.logged.resize(self.threads.len(), None);
        self.threads.len() - 1
    }

    /// Logs a call with the messages that are new in its request, and the reply if the agent got one.
    pub fn record(
        &mut self,
        thread: u32,
        request: &AgentRequest,
        call: ModelCall,
        reply: Option<Reply>,
        trial: &mut TrialContext,
    ) {
        let (at, sent) = ((thread - self.first) as usize, Sent::new(request));
        self.switch_to(at, trial);
        let mut thread = std::mem::take(&mut self.threads[at]);
        if thread.is_compacted_in(&sent) {
            trial.log.note(Event::Compaction);
            // Its replies with no tool call were the summary, or are outdated by it.
            let transcript = &trial.state().messages;
            let is_summary =
                |position: usize| transcript[position].as_reply().is_some_and(|reply| reply.tool_calls.is_empty());
            self.answers.retain(|(other, position)| *other != at || !is_summary(*position));
        }
        trial.log.note_call(call, Some(request.body()));
        let has_history = thread.is_empty() && sent.last_turn.is_some();
        let mut messages = thread.take(&sent, |id| has_history && self.threads.iter().any(|other| other.has_seen(id)));
        if trial.state().messages.is_empty() {
            messages.clone_from(&request.messages);
            trial.log.set_opening(messages.len());
        }
        messages.into_iter().for_each(|message| trial.record(message));
        if let Some(reply) = reply.map(Message::Assistant) {
            let position = trial.state().messages.len();
            // An agent that withholds its tools for a turn is asking for a summary.
            let is_answer = !reply.content().trim().is_empty() && (request.offers_tools() || !thread.has_tools);
            self.answers.extend(is_answer.then_some((at, position)));
            thread.add_reply(&reply, position);
            trial.record(reply);
        }
        self.threads[at] = thread;
        self.correct_output(trial);
        trial.show_progress();
    }

    /// Leaves the log in the agent's own thread.
    pub fn close(&mut self, trial: &mut TrialContext) {
        if let Some(at) = self.threads.iter().rposition(|thread| thread.kind == ThreadKind::Agent && !thread.is_empty())
        {
            self.switch_to(at, trial);
            self.correct_output(trial);
        }
    }

    fn switch_to(&mut self, at: usize, trial: &TrialContext) {
        let is_stale = |other: &usize| self.logged[*other].is_some_and(|kind| kind != self.threads[*other].kind);
        let stale = Vec::from_iter((0..self.threads.len()).filter(is_stale));
        for at in stale.into_iter().chain([at]) {
            let Thread { kind, caller, .. } = self.threads[at];
            if (self.current.replace(at), self.logged[at].replace(kind)) != (Some(at), Some(kind)) {
                trial.log.note(Event::Thread { thread: self.first + at as u32, kind, caller });
            }
        }
    }

    /// The log takes every reply for the output.
    fn correct_output(&self, trial: &mut TrialContext) {
        let last = self.answers.iter().rfind(|(at, _)| self.threads[*at].kind == ThreadKind::Agent);
        let output = last.map_or("", |(_, position)| trial.state().messages[*position].content());
        if output != trial.state().output {
            trial.set_output(output.to_owned());
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderMap;
    use evalq_core::events::Role;
    use evalq_core::threads::threads;
    use evalq_core::transcript::ToolCall;
    use serde_json::{Value, json};

    use super::*;
    use crate::context::TestTrial;

    /// `>said` is a turn, `!task` a turn that calls a tool, `<task` its result, and `#rules` a system prompt.
    fn written(word: &str) -> Value {
        let call = |id| json!([{"id": id, "function": {"name": "tool", "arguments": json!({"task": id}).to_string()}}]);
        match word.split_at(1) {
            (">", said) => json!({"role": "assistant", "content": said}),
            ("!", id) => json!({"role": "assistant", "tool_calls": call(id)}),
            ("<", id) => json!({"role": "tool", "tool_call_id": id, "content": "result"}),
            ("#", rules) => json!({"role": "system", "content": rules}),
            _ => json!({"role": "user", "content": word}),
        }
    }

    /// Each line is a request and, after `=`, its reply. One that starts with `-` offers no tools. Gives the threads,
    /// with `|` at each compaction, and the output.
    fn play(lines: &[&str]) -> (Vec<String>, String) {
        let mut trial = TestTrial::new("before", "").start();
        let mut dialogue = Dialogue::new(1);
        for line in lines {
            let (request, reply) =
                line.split_once(" = ").map_or((*line, None), |(request, reply)| (request, Some(reply)));
            let messages = Vec::from_iter(request.trim_start_matches('-').split(' ').map(written));
            let tools = if request.starts_with('-') { json!([]) } else { json!([{"type": "function"}]) };
            let body = json!({"messages": messages, "tools": tools});
            let mut request = AgentRequest::read("/v1/chat/completions", &HeaderMap::new(), body).unwrap();
            let reply = reply.map(|reply| match reply.split_at(1) {
                ("!", id) => {
                    let call =
                        ToolCall { id: id.into(), name: "tool".into(), arguments: json!({"task": id}).to_string() };
                    Reply { tool_calls: vec![call], ..Reply::default() }
                }
                (_, said) => said.into(),
            });
            let thread = dialogue.place(&mut request, &trial.state().messages, |_| false);
            dialogue.record(thread, &request, ModelCall::new(Role::Agent, thread, "m"), reply, &mut trial);
        }
        dialogue.close(&mut trial);
        let shown = threads(&trial.events()).into_iter().skip(1).map(|thread| {
            let words = thread.messages.iter().map(|at| {
                let message = &trial.state().messages[*at];
                let word = if message.content().is_empty() { "!" } else { message.content() };
                format!("{}{word}", if thread.compactions.contains(at) { "| " } else { "" })
            });
            format!("{:?}: {}", thread.kind, Vec::from_iter(words).join(" "))
        });
        (shown.collect(), trial.state().output.clone())
    }

    #[test]
    fn a_history_that_is_sent_again_or_cut_is_recorded_once() {
        let lines =
            ["rules task", "rules task = >a", "rules task >a ok", "rules task >a ok = >b", "task >reworded ok = >c"];
        assert_eq!(play(&lines), (vec!["Agent: rules task a ok b ok c".into()], "c".into()));
    }

    #[test]
    fn sub_agents_and_side_requests_have_threads_and_give_no_output() {
        let (threads, output) = play(&[
            "-title? = >Title",
            "#rules task = !look-here",
            "#helper look-here = !x",
            "#rules unannounced = >Nothing",
            "#rules task !look-here <look-here = >Done",
            "#helper look-here !x <x = >Late",
        ]);
        let expected = [
            "Side: title? Title",
            "Agent: rules task ! result Done",
            "SubAgent: helper look-here ! result Late",
            "SubAgent: rules unannounced Nothing",
        ];
        assert_eq!((threads, output.as_str()), (expected.map(String::from).into(), "Done"));
    }

    #[test]
    fn a_compacted_history_goes_on_in_its_thread_and_its_summary_is_no_output() {
        let start = ["#rules task = !a", "#rules task !a <a = !b", "#rules task !a <a !b <b sum-up = >the-summary"];
        for request in ["#rules So-far:the-summary = !c", "#rules So-far:the-summary !b <b = !c"] {
            let expected = "Agent: rules task ! result ! result sum-up the-summary | So-far:the-summary !";
            assert_eq!(play(&[&start[..], &[request]].concat()), (vec![expected.into()], String::new()));
        }
    }
}
