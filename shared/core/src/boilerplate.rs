//! Finds the blocks that command-line agents add to a user's message, so that a transcript can fold them away.

const TAGS: [&str; 6] = [
    "system-reminder",
    "environment_context",
    "environment_details",
    "user_instructions",
    "INSTRUCTIONS",
    "EXTRA_INFO",
];

/// A text in order, each such block with its tag. White space between them is left out.
pub fn parts(mut text: &str) -> Vec<(Option<&'static str>, &str)> {
    let mut parts = Vec::new();
    let mut from = 0;
    while from < text.len() {
        let line = text[from..].split_inclusive('\n').next().unwrap_or_default();
        let opens = |tag: &&str| {
            line.strip_prefix('<').and_then(|rest| rest.strip_prefix(tag)).is_some_and(|rest| rest.starts_with('>'))
        };
        let Some(tag) = TAGS.into_iter().find(opens) else {
            from += line.len();
            continue;
        };
        let Some((block, rest)) = text[from + tag.len() + 2..].split_once(&format!("</{tag}>")) else { break };
        parts.extend([(None, text[..from].trim_end()), (Some(tag), block.trim())]);
        (text, from) = (rest.trim_start_matches(['\r', '\n']), 0);
    }
    parts.push((None, text));
    parts.retain(|(tag, text)| tag.is_some() || !text.is_empty());
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_closed_block_that_starts_a_line_is_boilerplate() {
        let text = "<system-reminder>\na\n</system-reminder>\nDo é\n<environment_context>b</environment_context>\n";
        assert_eq!(parts(text), [(Some("system-reminder"), "a"), (None, "Do é"), (Some("environment_context"), "b")]);
        for text in ["Say <system-reminder>a</system-reminder>", "<system-reminder>\nopen", "<task>a</task>", " "] {
            assert_eq!(parts(text), [(None, text)]);
        }
    }
}
