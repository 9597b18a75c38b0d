//! A task's `[agent]`, and what its agent is given: the instruction, MCP servers, skills and a trajectory.

use evalq_core::plan::{Agent, McpServer, McpTransport, Network, Step};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::environment::network_mode;
use super::section::Section;
use super::settings::Solver;
use super::task::TaskFolder;
use super::variables::env_value;
use crate::trajectory::{self, Call, HistoryMessage};

pub(super) struct AgentSettings {
    pub time: Option<f64>,
    pub user: Option<String>,
    pub network: Option<Network>,
}

impl AgentSettings {
    pub fn read(mut agent: Section) -> Self {
        let read =
            Self { time: agent.seconds("timeout_sec"), user: agent.text("user"), network: network_mode(&mut agent) };
        agent.note_rest();
        read
    }
}

impl<'a> TaskFolder<'a> {
    /// The sample's input, which is taken from the first step, and the task's agent if the run has one.
    pub fn input_and_agent(
        &self,
        solver: &Solver,
        mut environment: Section<'a>,
        steps: &mut [Step],
    ) -> Option<(Value, Option<Agent>)> {
        // Harbor's oracle passes over all three.
        if matches!(solver, Solver::Oracle) {
            return Some((first_instruction(steps)?.into(), None));
        }
        let servers = environment.sections("mcp_servers").into_iter().filter_map(|server| self.mcp_server(server));
        let (servers, skills): (IndexMap<_, _>, _) = (servers.collect(), environment.text("skills_dir"));
        let folder = steps.first()?.name.as_ref().map(|name| format!("steps/{name}/")).unwrap_or_default();
        let trajectory = Some(format!("{folder}trajectory.json")).filter(|file| self.path(file).is_file());

        if let Solver::Agent(agent, recipe) = solver {
            let mut agent = Agent::clone(agent);
            agent.mcp_servers = servers.into_iter().chain(agent.mcp_servers).collect();
            agent.skills = skills.or(agent.skills);
            agent.trajectory = trajectory.map(|file| self.asset(&file)).or(agent.trajectory);
            if let Some((_, why)) = recipe.as_ref().and_then(|recipe| recipe.lacks(&agent)) {
                self.diagnostic("task.toml", why);
            }
            return Some((first_instruction(steps)?.into(), Some(agent)));
        }
        if servers.values().any(|server| !server.headers.is_empty()) {
            environment.diagnostic("mcp_servers", "only an --agent can use an MCP server that needs `headers`");
        }
        let addition = describe(&servers, skills.as_deref());
        steps.iter_mut().flat_map(|step| &mut step.instruction).for_each(|text| text.push_str(&addition));
        let instruction = first_instruction(steps)?;
        let Some(file) = trajectory else { return Some((instruction.into(), None)) };
        let mut messages = conversation(&self.text(&file)?).map_err(|why| self.diagnostic(&file, why)).ok()?;
        messages.push(json!({"role": "user", "content": instruction}));
        Some((messages.into(), None))
    }

    fn mcp_server(&self, mut server: Section) -> Option<(String, McpServer)> {
        if server.fields.get("transport").is_some_and(|transport| transport == "http") {
            server.fields["transport"] = "streamable-http".into();
        }
        let (name, transport) = (server.text("name"), server.take("transport").unwrap_or(McpTransport::Sse));
        let (url, command) = (server.text("url"), server.text("command"));
        let args = server.take("args").unwrap_or_default();
        let headers = server.texts("headers", |value| env_value(&self.variables.interpolate(value, &IndexMap::new())?));
        let read = match transport {
            McpTransport::Stdio => McpServer { command, args, ..McpServer::default() },
            _ => McpServer { url, headers, ..McpServer::default() },
        };
        let is_whole = read.url.is_some() || read.command.is_some();
        let name =
            name.filter(|_| is_whole).ok_or("a server needs a `name`, and a `url` or, for stdio, a `command`".into());
        let name = server.checked("", name);
        server.note_rest();
        Some((name?, McpServer { transport: Some(transport), ..read }))
    }
}

/// A task's only step does not repeat it, since a set may have thousands.
fn first_instruction(steps: &mut [Step]) -> Option<String> {
    let first = steps.first_mut()?;
    if first.name.is_some() { first.instruction.clone() } else { first.instruction.take() }
}

/// For a model that has only a shell, as Harbor's own terminal agent has.
fn describe(servers: &IndexMap<String, McpServer>, skills: Option<&str>) -> String {
    let mut text = String::new();
    if !servers.is_empty() {
        text.push_str("\n\nYou can use these MCP servers from the shell:");
    }
    for (name, server) in servers {
        let words = server.command.iter().chain(&server.args).map(String::as_str);
        let place = server.url.clone().or_else(|| shlex::try_join(words).ok()).unwrap_or_default();
        text.push_str(&format!("\n- {name} ({}): {place}", json!(server.transport()).as_str().unwrap_or_default()));
    }
    if let Some(folder) = skills {
        text.push_str(&format!(
            "\n\nThere are skills in {folder}. Each has a folder with a SKILL.md, which says when and how to use it."
        ));
    }
    text
}

/// An ATIF trajectory, as chat messages.
fn conversation(text: &str) -> Result<Vec<Value>, String> {
    let history = trajectory::read(text.as_bytes())?;
    if history.has_images {
        return Err("only an --agent can go on from a trajectory that is not all text".into());
    }
    let messages = history.messages.into_iter().enumerate();
    let written = messages.map(|(at, HistoryMessage { role, content, tool_calls, id, name, .. })| match role {
        "tool" => json!({"role": role, "tool_call_id": id, "name": name, "content": content}),
        // Some providers take a system message only at the start.
        "system" if at > 0 => json!({"role": "user", "content": content}),
        _ => {
            let calls = tool_calls.into_iter().map(|Call { id, name, arguments, free_form }| {
                let arguments = if free_form { json!({"input": arguments}) } else { arguments };
                json!({"id": id, "function": {"name": name, "arguments": arguments.to_string()}})
            });
            json!({"role": role, "content": content, "tool_calls": Vec::from_iter(calls)})
        }
    });
    Ok(written.collect())
}
