//! The `max_tokens` that evalq sends where the eval sets none and the API needs one: as much as the model allows.
//!
//! It starts at the most that the provider's models allow, and is lowered when the server rejects it.

use std::collections::HashMap;

use evalq_core::transcript::{Reply, Stop};
use parking_lot::Mutex;
use regex::regex;

use crate::error::ModelError;

/// Halving stops here.
const LOWEST_GUESS: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputLimit {
    /// The most that the model can write in one reply.
    Maximum(u64),
    /// What this request leaves of the context.
    Remaining(u64),
    /// Half of a limit that the server rejected without naming its own.
    Guess(u64),
}

impl OutputLimit {
    pub fn tokens(self) -> u64 {
        let (Self::Maximum(tokens) | Self::Remaining(tokens) | Self::Guess(tokens)) = self;
        tokens
    }

    /// The next limit to try, if `message` rejects this one.
    fn lowered(self, message: &str) -> Option<Self> {
        regex!(r"(?i)max_\w*tokens|(output|completion) tokens|the completion").find(message)?;
        let maximum =
            regex!(r"> (\d+), which is the maximum|\[1, ?(\d+)\]|(?:supports at most|less than or equal to) `?(\d+)");
        let lengths = [
            regex!(r"(?<input>\d+) \+ \d+ > (?<context>\d+)"),
            regex!(r"context length is (?<context>\d+) .*(?:\(|has )(?<input>\d+) (?:in the messages|input tokens)"),
        ];
        let number = |found: regex::Match| found.as_str().parse::<u64>().ok();
        let lowered = if let Some(lengths) = lengths.iter().find_map(|pattern| pattern.captures(message)) {
            Self::Remaining(number(lengths.name("context")?)?.checked_sub(number(lengths.name("input")?)?)?)
        } else if let Some(maximum) = maximum.captures(message) {
            Self::Maximum(maximum.iter().skip(1).flatten().find_map(number)?)
        } else {
            Some(self.tokens() / 2).filter(|half| *half >= LOWEST_GUESS).map(Self::Guess)?
        };
        (1..self.tokens()).contains(&lowered.tokens()).then_some(lowered)
    }

    /// Corrects the ending of a reply that this limit cut off.
    pub fn explain(self, reply: Reply) -> Result<Reply, ModelError> {
        match (self, reply.stop) {
            (Self::Remaining(_), Some(Stop::Length)) => Ok(Reply { stop: Some(Stop::Context), ..reply }),
            (Self::Guess(tokens), Some(Stop::Length)) => Err(ModelError::Rejected(
                format!(
                    "the reply was cut off at {tokens} tokens, and the server does not say how many it allows; set \
                 `max_tokens` in `generate`"
                )
                .into(),
            )),
            _ => Ok(reply),
        }
    }
}

/// The maximum of each model whose server has named one.
#[derive(Default)]
pub struct OutputLimits(Mutex<HashMap<String, u64>>);

impl OutputLimits {
    pub fn first(&self, model: &str, default: u64) -> OutputLimit {
        OutputLimit::Maximum(self.0.lock().get(model).map_or(default, |most| default.min(*most)))
    }

    /// The limit to try after `error`, or the error if the limit was not its cause.
    pub fn next(&self, model: &str, tried: OutputLimit, error: ModelError) -> Result<OutputLimit, ModelError> {
        let (ModelError::Rejected(cause) | ModelError::ContextFull(cause)) = &error else { return Err(error) };
        let lowered = tried.lowered(&cause.to_string()).ok_or(error)?;
        if let OutputLimit::Maximum(tokens) = lowered {
            self.0.lock().insert(model.into(), tokens);
        }
        Ok(lowered)
    }
}

#[cfg(test)]
mod tests {
    use super::OutputLimit::*;

    #[test]
    fn a_rejection_gives_the_next_limit() {
        let context = "This model's maximum context length is 9000 tokens";
        for (message, expected) in [
            ("max_tokens: 128000 > 64000, which is the maximum allowed for m-4", Some(Maximum(64_000))),
            ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", Some(Maximum(8192))),
            ("input length and `max_tokens` exceed context limit: 150000 + 128000 > 200000", Some(Remaining(50_000))),
            (
                &format!("{context}. You asked for 129000 (1000 in the messages, 128000 in the completion)"),
                Some(Remaining(8000)),
            ),
            (
                &format!("'max_tokens' is too large. {context} and your request has 50 input tokens"),
                Some(Remaining(8950)),
            ),
            (&format!("{context}. You asked for 138000 (10000 in the messages, 128000 in the completion)"), None),
            ("max_tokens is out of range", Some(Guess(64_000))),
            ("prompt is too long: 210000 tokens > 200000 maximum", None),
            ("temperature must be less than or equal to 1", None),
        ] {
            assert_eq!(Maximum(128_000).lowered(message), expected, "{message}");
        }
        assert_eq!(Guess(500).lowered("max_tokens is out of range"), None);
    }
}
