//! The worker's variables that a sandbox is passed. Their values are kept out of what it prints, which is stored.

use regex::bytes::Regex;

use super::{Output, SandboxError};

/// A shorter value, such as `1` or `true`, is no secret, and hiding it would garble all output.
const SHORTEST: usize = 8;
const REDACTED: &[u8] = b"[redacted]";

#[derive(Default)]
pub struct Secrets(Option<Regex>);

impl Secrets {
    pub fn named(names: &[String]) -> Self {
        let values = names.iter().filter_map(|name| std::env::var(name).ok()).filter(|value| value.len() >= SHORTEST);
        let mut patterns = Vec::from_iter(values.map(|value| regex::escape(&value)));
        // One value may start with another.
        patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.len()));
        Self((!patterns.is_empty()).then(|| Regex::new(&patterns.join("|")).ok()).flatten())
    }

    pub fn hide_in(&self, mut output: Output) -> Output {
        let Some(secret) = &self.0 else { return output };
        for stream in [&mut output.stdout, &mut output.stderr] {
            if stream.omitted == 0 {
                stream.head.append(&mut stream.tail);
            }
            for part in [&mut stream.head, &mut stream.tail] {
                *part = secret.replace_all(part, REDACTED).into();
            }
        }
        output
    }

    /// The failure of a service quotes its output.
    pub fn hide_in_error(&self, mut error: SandboxError) -> SandboxError {
        let (SandboxError::Broken(why) | SandboxError::Fault(why) | SandboxError::Refused(why)) = &mut error;
        if let Some(secret) = &self.0 {
            *why = String::from_utf8_lossy(&secret.replace_all(why.as_bytes(), REDACTED)).into();
        }
        error
    }
}
