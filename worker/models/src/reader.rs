//! Reads a response's body, as JSON or as server-sent events, into one JSON value. It does no I/O.

use evalq_core::transcript::TokenLogprob;
use serde_json::Value;

use super::error_body;
use crate::error::{ErrorKind, RequestError};
use crate::json::{parse_json, text};
use crate::logprobs::LogprobParser;
use crate::providers::{Asked, Assembler};

/// The most that is held of one response. That is some 16 million tokens of text, which no model writes.
pub const MAX_BYTES: usize = 64 << 20;
/// Twenty alternatives add 2 KB to each token of a JSON body.
const MAX_BYTES_WITH_LOGPROBS: usize = 1 << 30;
/// How much of a stream is read between two measurements of what is held.
const MEASURE_EVERY: usize = 4 << 20;
const KEEP_ALIVE_EVENTS: [&str; 2] = ["ping", "keepalive"];

/// What came of one request.
#[derive(Default)]
pub struct Exchange {
    /// As much of the response as arrived.
    pub response: Value,
    pub logprobs: Vec<TokenLogprob>,
    /// How many stream events arrived.
    pub events: u64,
    pub error: Option<RequestError>,
}

pub struct Reader<'a> {
    assembler: Box<dyn Assembler>,
    asked: &'a Asked<'a>,
    /// The first byte tells, since servers mislabel both forms.
    is_json: Option<bool>,
    /// All of a JSON body, or a stream's unfinished line.
    pending: Vec<u8>,
    /// The unfinished event.
    data: Vec<u8>,
    events: u64,
    unmeasured: usize,
    parser: LogprobParser,
    logprobs: Vec<TokenLogprob>,
}

impl<'a> Reader<'a> {
    pub fn new(assembler: Box<dyn Assembler>, asked: &'a Asked<'a>) -> Self {
        let (pending, data, parser, logprobs) = Default::default();
        Self { assembler, asked, is_json: None, pending, data, events: 0, unmeasured: 0, parser, logprobs }
    }

    /// Whether anything but white space, comments, keep-alive events and word of a queue has arrived.
    pub fn has_begun(&self) -> bool {
        self.progress() > 0
    }

    /// Grows with each piece of the reply itself.
    pub fn progress(&self) -> u64 {
        if self.is_json == Some(true) { self.pending.len() as u64 } else { self.events }
    }

    pub fn is_closed(&self) -> bool {
        self.assembler.is_closed()
    }

    pub fn push(&mut self, chunk: &[u8]) -> Result<(), RequestError> {
        self.check_size(chunk.len())?;
        self.is_json = self.is_json.or_else(|| chunk.trim_ascii_start().first().map(|byte| b"{[".contains(byte)));
        if self.is_json == Some(true) {
            self.pending.extend_from_slice(chunk);
            return Ok(());
        }
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.pending.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                if let Some(data) = self.pending.strip_prefix(b"data:") {
                    self.data.extend_from_slice(data);
                } else if self.pending.trim_ascii().is_empty() {
                    self.end_event()?;
                }
                self.pending.clear();
            }
        }
        Ok(())
    }

    fn check_size(&mut self, arrived: usize) -> Result<(), RequestError> {
        self.unmeasured += arrived;
        if self.unmeasured < MEASURE_EVERY {
            return Ok(());
        }
        self.unmeasured = 0;
        let logprobs: usize = self.logprobs.iter().map(TokenLogprob::size).sum();
        let limit = if self.asked.logprobs { MAX_BYTES_WITH_LOGPROBS } else { MAX_BYTES };
        if self.pending.len() + self.data.len() + self.assembler.size() + logprobs > limit {
            let message = format!("the reply holds over {} MiB; set `max_tokens`", limit >> 20);
            return Err(RequestError::new(ErrorKind::Rejected, message));
        }
        Ok(())
    }

    /// `parse` reads JSON that has no log probabilities, or has to keep them in place for an agent.
    fn split(
        parser: &mut LogprobParser,
        asked: &Asked,
        bytes: &[u8],
        parse: impl FnOnce(&[u8]) -> serde_json::Result<Value>,
    ) -> Result<(Value, Vec<TokenLogprob>), RequestError> {
        let (value, logprobs) = parser.parse(bytes).filter(|(_, found)| !found.is_empty()).unzip();
        let value = value.filter(|_| !asked.by_agent).map_or_else(|| parse(bytes), Ok);
        Ok((value.map_err(RequestError::invalid)?, logprobs.filter(|_| asked.logprobs).unwrap_or_default()))
    }

    fn end_event(&mut self) -> Result<(), RequestError> {
        match self.data.trim_ascii() {
            b"" => {}
            b"[DONE]" => self.assembler.done(),
            data => {
                let (event, logprobs) = Self::split(&mut self.parser, self.asked, data, parse_json)?;
                if let Some(error) = error_body::within(&event) {
                    return Err(error);
                }
                let kind = text(&event["type"]);
                self.events += u64::from(!KEEP_ALIVE_EVENTS.contains(&kind) && event["response"]["status"] != "queued");
                // In Responses, every event that is not a delta repeats earlier ones.
                if kind.is_empty() || kind.ends_with(".delta") {
                    self.logprobs.extend(logprobs);
                } else if logprobs.len() > self.logprobs.len() {
                    self.logprobs = logprobs;
                }
                self.asked.listener.inspect(|listener| listener.event(&event));
                if let Value::Object(event) = event {
                    self.assembler.push(event);
                }
            }
        }
        self.data.clear();
        Ok(())
    }

    /// `outcome` says how the transfer ended.
    pub fn finish(mut self, outcome: Result<(), RequestError>) -> Exchange {
        // The last event may lack its blank line.
        let outcome = outcome.and_then(|()| self.push(b"\n\n"));
        let Self { assembler, asked, is_json, pending, events, mut parser, logprobs, .. } = self;
        let (response, logprobs, unfinished) = match is_json {
            Some(true) if outcome.is_err() => Default::default(),
            Some(true) => match Self::split(&mut parser, asked, &pending, |body| assembler.parse(body)) {
                Ok((response, logprobs)) => (response, logprobs, None),
                Err(error) => (Value::Null, Vec::new(), Some(error)),
            },
            _ if assembler.is_whole() => (assembler.finish(), logprobs, None),
            _ if events == 0 => {
                (Value::Null, logprobs, Some(RequestError::invalid("the reply holds neither JSON nor events")))
            }
            _ => (assembler.finish(), logprobs, Some(RequestError::invalid("the stream was cut short"))),
        };
        let error = outcome.err().or_else(|| error_body::within(&response)).or(unfinished);
        Exchange { response, logprobs, events, error }
    }
}

#[cfg(test)]
mod tests {
    use evalq_core::providers::Api;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::providers;

    const STREAM: &str = ": hello\r\n\r\nevent: x\r\ndata:{\"choices\": [{\"delta\":\r\ndata: {\"content\": \"é😀\"}}]}\r\n\r\n\
        data: {\"choices\": [{\"delta\": {\"content\": \"!\"}, \"finish_reason\": \"stop\"}]}\n\ndata: [DONE]\n\n";

    #[test]
    fn keep_alives_are_not_the_beginning() {
        let asked = Asked::default();
        for (idle, first) in [(" \n", "{"), (": wait\n\nevent: ping\ndata: {\"type\": \"ping\"}\n\n", "data: {}\n\n")] {
            let mut reader = Reader::new(providers::of(Api::Anthropic).unwrap().assembler(), &asked);
            let begun = [idle, idle, first].map(|bytes| reader.push(bytes.as_bytes()).is_ok() && reader.has_begun());
            assert_eq!(begun, [false, false, true]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn where_the_bytes_are_split_makes_no_difference(size in 1..STREAM.len()) {
            let (chat, asked) = (providers::of(Api::OpenAiChat).unwrap(), Asked::default());
            let mut reader = Reader::new(chat.assembler(), &asked);
            let outcome = STREAM.as_bytes().chunks(size).try_for_each(|chunk| reader.push(chunk));
            let mut exchange = reader.finish(outcome);
            prop_assert!(exchange.error.is_none());
            prop_assert_eq!(chat.reply(&mut exchange.response, &asked).unwrap().content, "é😀!");
        }
    }
}
