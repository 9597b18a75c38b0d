//! The simulated user, who answers each reply that has no tool call.

use evalq_core::events::Role;
use evalq_core::plan::User;
use evalq_core::transcript::{Message, Reply, Stop};
use evalq_core::trial::EndedBy;
use evalq_evalfile::template::Context;
use serde_json::{Map, Value};

use super::tool_loop::MALFORMED;
use crate::context::{Prompt, TrialContext, TrialError};

const END: &str = "[END]";

pub async fn next_message(user: &User, trial: &TrialContext) -> Result<String, TrialError> {
    let context = Context::new(trial.state());
    let said = trial.log.own_messages().iter().filter(|message| is_users(message)).count();
    let text = match user {
        User::Lines(lines) => lines.get(said).map(|line| trial.render(line, &context)).transpose()?,
        User::From(expression) => {
            let lines = trial.run.templates.evaluate(expression, &context);
            let lines = lines.map_err(|error| TrialError::of_template(error, expression))?;
            let lines = serde_json::from_value::<Vec<String>>(lines);
            let lines =
                lines.map_err(|_| TrialError::permanent(format!("`user`: `{expression}` is not a list of texts")))?;
            lines.into_iter().nth(said)
        }
        User::Model { model, system, generate } => {
            ask_model(trial, model, &trial.render(system, &context)?, generate).await?
        }
    };
    text.ok_or_else(|| TrialError::Ended(EndedBy::User, "the user had no more to say".into()))
}

fn is_users(message: &Message) -> bool {
    matches!(message, Message::User { content, .. } if content != MALFORMED)
}

/// The user's model sees the conversation from the other side, and none of the tool calls.
async fn ask_model(
    trial: &TrialContext,
    model: &str,
    persona: &str,
    generate: &Map<String, Value>,
) -> Result<Option<String>, TrialError> {
    let content = format!(
        "{persona}\n\nYou play the user in a conversation with an assistant. Write only your next message. \
             When you have nothing more to ask or add, write only {END}."
    );
    let mut messages = vec![Message::System { content }, Message::user("Hello! How can I help?")];
    for message in &trial.state().messages {
        match (message, messages.last_mut()) {
            (Message::User { content, .. }, _) if is_users(message) => {
                messages.push(Message::Assistant(Reply { content: content.clone(), ..Reply::default() }));
            }
            (Message::Assistant(reply), Some(Message::User { content, .. })) => {
                *content += &format!("\n\n{}", reply.content)
            }
            // Providers refuse an empty message.
            (Message::Assistant(reply), _) if reply.content.trim().is_empty() => messages.push(Message::user("…")),
            (Message::Assistant(reply), _) => messages.push(Message::user(&reply.content)),
            (Message::System { .. } | Message::User { .. } | Message::Tool(_), _) => {}
        }
    }
    let reply = trial.ask(Prompt { role: Role::User, model, messages: &messages, generate }).await;
    let reply = reply.map_err(|error| error.outside("the simulated user"))?;
    let text = reply.content.trim();
    if text.is_empty() || reply.stop == Some(Stop::Refusal) {
        return Err(TrialError::transient("the simulated user refused, or gave an empty reply"));
    }
    if matches!(reply.stop, Some(Stop::Length | Stop::Context)) {
        return Err(TrialError::transient("the simulated user was cut off; raise `user.generate.max_tokens`"));
    }
    Ok((!text.trim_end_matches(['.', '*', '`', '"']).ends_with(END)).then(|| text.into()))
}
