//! A command's output as text.

pub mod missing;

use evalq_core::words;

use crate::sandboxes::{Captured, Exit, Output};

/// How much of a command's output explains a score or a failure.
const ENDING_BYTES: usize = 4096;

/// What was kept of a stream. Any gap in it lies further from both ends than [`shortened`] reaches.
pub fn text(stream: &Captured) -> String {
    String::from_utf8_lossy(&[stream.head.as_slice(), &stream.tail].concat()).into_owned()
}

/// Standard error and a newline, if there is any, then standard output.
fn combined(output: &Output) -> String {
    let (stderr, stdout) = (text(&output.stderr), text(&output.stdout));
    if stderr.is_empty() { stdout } else { format!("{stderr}\n{stdout}") }
}

/// The head and tail of the output, within `most` bytes, with a marker between them if anything was left out.
pub fn shortened(output: &Output, most: usize) -> String {
    words::shortened(combined(output), most, output.stdout.omitted + output.stderr.omitted)
}

/// The end of each stream. A long standard output must not push out the error that explains it.
pub fn ending(output: &Output) -> String {
    let endings = [&output.stdout, &output.stderr].map(|stream| {
        let whole = text(stream);
        whole[whole.ceil_char_boundary(whole.len().saturating_sub(ENDING_BYTES))..].to_string()
    });
    endings.into_iter().fold(String::new(), with_line)
}

/// Appends `line` on a line of its own.
pub fn with_line(mut text: String, line: impl AsRef<str>) -> String {
    if !text.is_empty() && !text.ends_with('\n') && !line.as_ref().is_empty() {
        text.push('\n');
    }
    text + line.as_ref()
}

/// How the command failed, if it did.
pub fn failure(output: &Output) -> Option<String> {
    match &output.exit {
        Exit::Code(0) => None,
        Exit::Code(code) => Some(format!("exit code {code}")),
        Exit::TimedOut => Some("timed out".into()),
        Exit::NotStarted(why) => Some(format!("could not start: {why}")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn whole(bytes: Vec<u8>) -> Captured {
        Captured { head: bytes, tail: Vec::new(), omitted: 0 }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_shorten_to_their_own_head_and_tail(stdout: Vec<u8>, stderr: Vec<u8>, most in 0_usize..200) {
            let output = Output { stdout: whole(stdout), stderr: whole(stderr), exit: Exit::Code(0) };
            let (all, short) = (combined(&output), shortened(&output, most));
            match short.split_once("\n[… ").and_then(|(head, rest)| Some((head, rest.split_once(" …]\n")?.1))) {
                Some((head, tail)) => prop_assert!(all.starts_with(head) && all.ends_with(tail) && head.len() + tail.len() <= most),
                None => prop_assert!(short == all && all.len() <= most),
            }
        }
    }
}
