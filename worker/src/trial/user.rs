//! The simulated user, who answers each reply that has no tool call.

use evalq_shared::spec::User;
use evalq_shared::template::Context;
use evalq_shared::transcript::{Message, Reply, Stop};
use evalq_shared::trial::EndedBy;
use serde_json::{Map, Value};

use super::Trial;
use crate::Setback;
use crate::models::Request;

const END: &str = "[END]";

impl Trial {
    pub(super) async fn simulate(&self, user: &User) -> Result<String, Setback> {
        let context = Context::new(&self.state);
        let own = self.state.messages.iter().skip(self.opening);
        let said = own.filter(|message| matches!(message, Message::User { .. })).count();
        let text = match user {
            User::Lines(lines) => lines.get(said).map(|line| self.render(line, &context)).transpose()?,
            User::From(expression) => {
                let lines = self.host.templates.evaluate(expression, &context);
                let lines = lines.map_err(|error| Setback::of_template(error, expression))?;
                let lines = serde_json::from_value::<Vec<String>>(lines);
                let lines =
                    lines.map_err(|_| Setback::Fatal(format!("`user`: `{expression}` is not a list of texts")))?;
                lines.into_iter().nth(said)
            }
            User::Model { model, system, generate } => {
                self.ask_user_model(model, &self.render(system, &context)?, generate).await?
            }
        };
        text.ok_or_else(|| Setback::Ended(EndedBy::User, "the user had no more to say".into()))
    }

    /// The user's model sees the conversation from the other side, and none of the tool calls.
    async fn ask_user_model(
        &self,
        model: &str,
        persona: &str,
        generate: &Map<String, Value>,
    ) -> Result<Option<String>, Setback> {
        let content = format!(
            "{persona}\n\nYou play the user in a conversation with an assistant. Write only your next message. \
             When you have nothing more to ask or add, write only {END}."
        );
        let mut messages = vec![Message::System { content }, Message::user("Hello! How can I help?")];
        for message in &self.state.messages {
            match (message, messages.last_mut()) {
                (Message::User { content, .. }, _) => {
                    messages.push(Message::Assistant(Reply { content: content.clone(), ..Reply::default() }));
                }
                (Message::Assistant(reply), Some(Message::User { content, .. })) => {
                    *content += &format!("\n\n{}", reply.content)
                }
                // Providers refuse an empty message.
                (Message::Assistant(reply), _) if reply.content.trim().is_empty() => messages.push(Message::user("…")),
                (Message::Assistant(reply), _) => messages.push(Message::user(&reply.content)),
                (Message::System { .. } | Message::Tool(_), _) => {}
            }
        }
        let request = Request { model, messages: &messages, tools: &[], generate, row: &Value::Null };
        let reply = self.host.models.generate(request, self).await;
        let reply = reply.map_err(|error| Setback::from(error).not_the_models("the simulated user"))?;
        let text = reply.content.trim();
        if text.is_empty() || reply.stop == Some(Stop::Refusal) {
            return Err(Setback::Fault("the simulated user refused, or gave an empty reply".into()));
        }
        if matches!(reply.stop, Some(Stop::Length | Stop::Context)) {
            return Err(Setback::Fault("the simulated user was cut off; raise `user.generate.max_tokens`".into()));
        }
        Ok((!text.ends_with(END)).then(|| text.into()))
    }
}
