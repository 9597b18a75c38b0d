//! The command that starts an agent: the eval's own, or the one that a named agent's recipe gives.

use anyhow::Context as _;
use evalq_core::events::Event;
use evalq_core::plan::{Agent, McpServer, NamedAgent, Network, Programs};
use evalq_core::providers::split_model;
use evalq_core::transcript::Message;
use evalq_evalfile::template::Context;
use evalq_evalfile::trajectory;
use serde_json::{Map, Value, json};

use super::MAX_OUTPUT;
use crate::context::{TrialContext, TrialError, duration};
use crate::sandboxes::{Command, Content, Program, Sandbox};

/// A longer answer is taken from the transcript.
const MOST_ANSWER_BYTES: usize = 4 << 20;

/// What any agent is given.
struct Inputs {
    origin: String,
    model: String,
    prompt: String,
    system: Option<String>,
    mcp_servers: Map<String, Value>,
    /// In ATIF.
    trajectory: Option<Vec<u8>>,
}

/// The same for every trial, since it gets into requests, which must repeat for stored replies to answer them.
fn state_folder() -> String {
    format!("{}/state", Programs::STATE)
}

/// An agent chooses its prompt and tools by the model, so in a fork it is told the one that took the recorded turns.
fn model_as_told(trial: &TrialContext) -> Option<&str> {
    trial.plan().fork.as_ref().map(|fork| fork.model.as_str()).or(trial.model())
}

/// Also puts a named agent's files in place, in a state folder that is new each time.
pub async fn command(agent: &Agent, trial: &TrialContext, sandbox: &Sandbox, port: u16) -> Result<Command, TrialError> {
    let context = Context::new(trial.state());
    let inputs = Inputs::read(agent, trial, &context, port).await?;
    let mut command = Command {
        env: inputs.variables(agent),
        stdin: inputs.prompt.clone().into(),
        user: agent.user.clone(),
        // The trial's own clock stops it.
        timeout: duration(1e7),
        max_output: MAX_OUTPUT,
        ..Command::new(Program::Shell(agent.run.clone()))
    };
    match trial.plan().named_agent(agent) {
        Some(named) => {
            let followed = follow_recipe(&named, agent, inputs, trial, sandbox, &mut command).await;
            followed.map_err(|error| error.outside("starting the agent"))?;
        }
        None => {
            let servers = Some(inputs.mcp_servers).filter(|servers| !servers.is_empty());
            command.env.extend(inputs.system.map(|system| ("EVALQ_SYSTEM".into(), system)));
            command.env.extend(servers.map(|servers| ("EVALQ_MCP_SERVERS".into(), Value::from(servers).to_string())));
            command.attachment = inputs.trajectory.map(|atif| ("EVALQ_TRAJECTORY".into(), atif.into()));
        }
    }
    command.env.extend(trial.provisioner().render_env(&agent.env, &context)?);
    Ok(command)
}

/// The final answer of a named agent that has exited with 0, if it reports one.
pub async fn answer(agent: &Agent, sandbox: &Sandbox) -> Option<String> {
    agent.name.as_ref()?;
    // Whatever is wrong with the sandbox shows when it is scored.
    let bytes = sandbox.read(None, &format!("{}/output", state_folder()), MOST_ANSWER_BYTES).await.ok()??;
    let text = String::from_utf8_lossy(&sandbox.secrets.hide(&bytes)).trim_end().to_owned();
    (!text.is_empty() && bytes.len() < MOST_ANSWER_BYTES).then_some(text)
}

impl Inputs {
    async fn read(agent: &Agent, trial: &TrialContext, context: &Context, port: u16) -> Result<Self, TrialError> {
        let server = |(name, server): (&String, &McpServer)| {
            let headers = trial.provisioner().render_env(&server.headers, context)?;
            let headers = Map::from_iter(headers.into_iter().map(|(name, value)| (name, value.into())));
            let (McpServer { url, command, args, .. }, transport) = (server, server.transport());
            let server =
                json!({"transport": transport, "url": url, "command": command, "args": args, "headers": headers});
            Ok((name.clone(), server))
        };
        let mut trajectory = None;
        // Only a task's first step goes on from it.
        let is_first_step = || !trial.events().iter().any(|it| matches!(it, Event::Verified { .. }));
        if let Some(path) = agent.trajectory.as_ref().filter(|_| is_first_step()) {
            let asset = trial.provisioner().asset(&trial.render(path, context)?).await?;
            let read = tokio::fs::read(&asset.file).await.context("cannot read the `trajectory`");
            trajectory = Some(read.map_err(TrialError::Transient)?);
        }
        Ok(Self {
            origin: format!("http://127.0.0.1:{port}"),
            model: model_as_told(trial).and_then(split_model).map_or("", |(_, name)| name).into(),
            prompt: Vec::from_iter(trial.state().input.messages().iter().map(Message::content)).join("\n\n"),
            system: trial.plan().system.as_ref().map(|system| trial.render(system, context)).transpose()?,
            mcp_servers: agent.mcp_servers.iter().map(server).collect::<Result<_, TrialError>>()?,
            trajectory,
        })
    }

    fn variables(&self, agent: &Agent) -> Vec<(String, String)> {
        let base = format!("{}/v1", self.origin);
        let usual = [
            ("EVALQ_MODEL", self.model.as_str()),
            ("EVALQ_BASE_URL", &base),
            ("OPENAI_BASE_URL", &base),
            ("OPENAI_API_BASE", &base),
            ("ANTHROPIC_BASE_URL", &self.origin),
            // Clients insist on a key. The proxy drops this one and adds the real one outside the sandbox.
            ("OPENAI_API_KEY", "evalq-proxy"),
            ("ANTHROPIC_API_KEY", "evalq-proxy"),
        ];
        let skills = agent.skills.as_deref().map(|folder| ("EVALQ_SKILLS", folder));
        usual.into_iter().chain(skills).map(|(name, value)| (name.into(), value.into())).collect()
    }
}

async fn follow_recipe(
    named: &NamedAgent<'_>,
    agent: &Agent,
    Inputs { origin, model, prompt, system, mcp_servers, trajectory }: Inputs,
    trial: &TrialContext,
    sandbox: &Sandbox,
    command: &mut Command,
) -> Result<(), TrialError> {
    let (recipe, state) = (named.recipe, state_folder());
    let history = trajectory.as_deref().map(trajectory::read).transpose().map_err(TrialError::permanent)?;
    let mut trajectory = history.unwrap_or_default().messages;
    // Harbor leaves these out of an agent's session.
    trajectory.retain(|message| !message.is_observation);
    let context = Context::new(&json!({
        "origin": origin,
        "model": model,
        "api": model_as_told(trial).and_then(|model| trial.runtime.api(model)),
        "prompt": prompt,
        "system": system,
        "mcp_servers": mcp_servers,
        "trajectory": trajectory,
        "version": named.record().version,
        "state": state,
        "workdir": sandbox.workdir(),
    }));
    let user = agent.user.as_deref();
    sandbox.put_as(user, None, &state, Content::WorldWritableFolder).await?;
    for (name, template) in &recipe.files {
        let text = trial.render(template, &context)?;
        if !text.trim().is_empty() {
            sandbox.put_as(user, None, &format!("{state}/{name}"), Content::Bytes(text.into())).await?;
        }
    }
    if let Some(stdin) = &recipe.stdin {
        command.stdin = trial.render(stdin, &context)?.into();
    }
    command.env.extend([("EVALQ_AGENT".into(), Programs::FOLDER.into()), ("EVALQ_AGENT_STATE".into(), state)]);
    let step = trial.events().iter().filter(|event| matches!(event, Event::Step { .. })).count().saturating_sub(1);
    let network = trial.task().steps.get(step).and_then(|step| step.network.as_ref());
    let is_online = *network.unwrap_or(&trial.task().sandbox.network) == Network::Public;
    command.env.extend(is_online.then(|| ("EVALQ_ONLINE".into(), "1".into())));
    for (name, template) in &recipe.env {
        command.env.push((name.clone(), trial.render(template, &context)?));
    }
    let args = shlex::try_join(agent.args.iter().map(String::as_str)).context("`args` cannot be quoted")?;
    command.program = Program::Shell(format!("set -- {args}\n{}", recipe.run));
    Ok(())
}
