//! One trial as text. Each message is indented, so it cannot be mistaken for one of evalq's headings.

use evalq_core::boilerplate;
use evalq_core::fork::Divergence;
use evalq_core::transcript::{Message, ToolResult};
use evalq_core::trial::TrialRecord;
use evalq_core::words::plain;
use serde_json::{Map, Value};

use super::{counted, duration, number, one_line};

/// An agent's system prompt is folded if it is longer.
const LONGEST_PROMPT: usize = 600;

fn block(heading: &str, body: &str) -> String {
    let indented = body.trim_end().lines().map(|line| format!("\n    {line}"));
    one_line(heading) + &String::from_iter(indented)
}

pub fn trial(trial: &TrialRecord) -> String {
    let outcome = &trial.outcome;
    let ended = outcome.ended_by.map(|ended_by| format!(", ended by {ended_by}")).unwrap_or_default();
    let (attempts, tokens) = (counted(trial.attempts.into(), "attempt"), counted(outcome.usage.tokens(), "token"));
    let heading = format!("Sample {}, epoch {}: {}{ended}", trial.sample_id, trial.epoch, trial.state);
    let mut blocks = vec![one_line(&format!("{heading} ({attempts}, {tokens}, {})", duration(outcome.seconds)))];
    let unstarted = if trial.messages.is_empty() { trial.input.messages() } else { Vec::new() };
    let folds = has_agent(trial);
    if trial.threads.is_empty() {
        blocks.extend(trial.messages.iter().chain(&unstarted).flat_map(|said| message(said, folds)));
    }
    for thread in &trial.threads {
        let step = thread.step.as_ref().map(|step| format!(", in the step {step}")).unwrap_or_default();
        let heading = format!("== Thread {}: {}{step}", thread.id, thread.kind.in_words().to_lowercase());
        blocks.extend((trial.threads.len() > 1).then(|| one_line(&heading)));
        for position in &thread.messages {
            blocks.extend(
                thread.compactions.contains(position).then(|| "-- Compaction: the agent shortened its history".into()),
            );
            blocks.extend(trial.messages.get(*position).into_iter().flat_map(|said| message(said, folds)));
        }
    }
    for Divergence { turn, recorded, rebuilt } in &trial.diverged {
        blocks.extend([block(&format!("turn {turn} first gave"), recorded), block("and when it ran again", rebuilt)]);
    }
    let refused = String::from_iter(trial.refused.iter().map(|refusal| format!("{refusal}\n")));
    blocks.extend((!refused.is_empty()).then(|| block("refused connections", &refused)));
    blocks.extend(trial.target.all().iter().filter(|target| !target.is_empty()).map(|target| block("target", target)));
    blocks.extend(trial.earlier_failures().iter().map(|why| block("failed attempt", why)));
    blocks.extend(outcome.error.iter().map(|error| block("error", error)));
    blocks.extend(outcome.scores.iter().map(|(name, score)| {
        let value = score.value.map_or("unscored".into(), |value| value.to_string());
        let cause = score.cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
        let answer = score.answer.as_ref().map(|answer| format!(", for the answer {answer}")).unwrap_or_default();
        block(&format!("score {name}: {value}{cause}{answer}"), score.explanation.as_deref().unwrap_or_default())
    }));
    blocks.join("\n\n")
}

/// A command-line agent's last message is what it printed, which answers no call.
fn has_agent(trial: &TrialRecord) -> bool {
    let mut results = trial.messages.iter().filter_map(Message::as_tool_result);
    trial.threads.iter().any(|thread| thread.step.is_none())
        || results.any(|result| result.name == "agent" && result.tool_call_id.is_empty())
}

fn folded(what: &str, text: &str) -> String {
    format!("[{what}: {}, in --json]", counted(text.lines().count() as u64, "line"))
}

/// `folds` leaves out an agent's boilerplate.
fn message(message: &Message, folds: bool) -> Vec<String> {
    let with_images = |heading: String| match message.images().len() {
        0 => heading,
        count => format!("{heading}, with {}", counted(count as u64, "image")),
    };
    match message {
        Message::System { content } if folds && content.len() > LONGEST_PROMPT => {
            vec![block("system", &folded("prompt", content))]
        }
        Message::System { content } => vec![block("system", content)],
        Message::User { content, .. } if folds => {
            let parts = boilerplate::parts(content)
                .into_iter()
                .map(|(tag, text)| tag.map_or(text.into(), |tag| folded(tag, text)));
            vec![block(&with_images("user".into()), &Vec::from_iter(parts).join("\n"))]
        }
        Message::User { content, .. } => vec![block(&with_images("user".into()), content)],
        Message::Assistant(reply) => {
            let reasoning = reply.reasoning.iter().map(|reasoning| block("assistant, reasoning", reasoning));
            let text =
                (!reply.content.is_empty() || reply.tool_calls.is_empty()).then(|| block("assistant", &reply.content));
            let calls = reply
                .tool_calls
                .iter()
                .map(|call| block(&format!("assistant calls {}", call.name), &arguments(&call.arguments)));
            reasoning.chain(text).chain(calls).collect()
        }
        Message::Tool(result) => vec![block(&with_images(tool_heading(result)), &result.content)],
    }
}

fn arguments(text: &str) -> String {
    let Ok(fields) = serde_json::from_str::<Map<String, Value>>(text) else { return text.into() };
    let line = |(name, value): (&String, &Value)| format!("{name}: {}\n", plain(value));
    fields.iter().map(line).collect()
}

fn tool_heading(result: &ToolResult) -> String {
    let mut parts = vec![format!("{} {}", result.name, if result.error.is_some() { "fails" } else { "answers" })];
    parts.extend(result.flags.iter().map(|flag| format!("flagged `{flag}`")));
    parts.extend(result.monitor.iter().map(|verdict| format!("suspicion {}", number(verdict.suspicion))));
    parts.join(", ")
}
