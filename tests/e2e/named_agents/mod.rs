//! Codex and Claude Code themselves, installed from PyPI, each against a stand-in that speaks its own API.

mod installing;
mod stand_in;

use evalq_core::report::RunStatus;
use serde_json::{Value, json};

use self::stand_in::{ANSWER, StandIn};
use crate::support::{Lab, test_image};

/// Answers `initialize`, and has one tool.
const MCP_SERVER: &str = r#"
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}},
        "tools/list": {"tools": [{"name": "look_up_zebras", "description": sys.argv[1], "inputSchema": {"type": "object"}}]},
    }.get(request["method"], {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"#;
/// Nothing in it may be read as a shell's, a template's or a file format's own.
const AWKWARD: &str = "it's \"$(so)\" \\n é";

struct Subject {
    name: &'static str,
    version: &'static str,
    api: &'static str,
    /// Its tool for commands, and that tool's argument.
    shell: (&'static str, &'static str),
}

const CODEX: Subject =
    Subject { name: "codex", version: "0.173.0", api: "openai-responses", shell: ("exec_command", "cmd") };
const CLAUDE: Subject =
    Subject { name: "claude-code", version: "2.1.358", api: "anthropic", shell: ("Bash", "command") };

impl Subject {
    /// With the provider `own`, whose model runs this command and then answers.
    fn lab(&self, command: &str) -> (Lab, StandIn) {
        let model = StandIn::start(self.shell.0, json!({self.shell.1: command}));
        let provider =
            format!("[providers.own]\napi = '{}'\nbase_url = '{}/v1'\nstream = false", self.api, model.url());
        let lab = Lab::with_settings(&provider);
        lab.install_agent(self.name);
        (lab, model)
    }

    fn solves_a_harbor_task(&self) {
        let (lab, _model) = self.lab("echo 42 >/srv/answer");
        let config = format!("[environment]\nnetwork_mode = 'no-network'\ndocker_image = '{}'", test_image());
        lab.write("tasks/t/task.toml", config);
        lab.write("tasks/t/instruction.md", "Do it.");
        let check = "grep -qx 42 /srv/answer && ! ls -A /root /tmp | grep -iE 'codex|claude'";
        lab.write("tasks/t/tests/test.sh", format!("#!/bin/bash\n{check} && echo 1 >/logs/verifier/reward.txt"));

        let run: RunStatus = lab.json(&["run", "tasks", "--agent", self.name, "--model", "own/m"]);
        assert_eq!(run.scores["reward"].mean, Some(1.), "{:#?}", lab.results(&run));
        assert_eq!((&*run.agents[0].name, &*run.agents[0].version), (self.name, self.version));
        assert_eq!(lab.results(&run)[0].outcome.output, ANSWER);
        let trajectory = &crate::atif::trajectories(&lab, &run.id.0)["t_epoch_1.json"];
        assert_eq!([&trajectory["agent"]["name"], &trajectory["agent"]["version"]], [self.name, self.version]);
        let steps = trajectory["steps"].as_array().unwrap();
        let step = steps.iter().find(|step| step["tool_calls"][0]["function_name"] == self.shell.0).unwrap();
        assert_eq!(step["observation"]["results"][0]["source_call_id"], step["tool_calls"][0]["tool_call_id"]);
        let stored = std::fs::read_dir(lab.path(".evalq")).unwrap().map(|file| file.unwrap().metadata().unwrap().len());
        assert!(stored.sum::<u64>() < 5 << 20);
    }

    fn takes_all_that_an_eval_gives(&self, sandbox: Value, user: Option<&str>) {
        let (lab, model) = self.lab("echo \"$GIVEN\" >/tmp/given; touch \"$EVALQ_AGENT/new\" || touch /tmp/read-only");
        let call =
            json!({"tool_call_id": "old", "function_name": self.shell.0, "arguments": {self.shell.1: "seeded call"}});
        let steps = json!([
            {"source": "user", "message": format!("seeded question {AWKWARD}")},
            {"source": "agent", "message": "", "tool_calls": [call],
             "observation": {"results": [{"source_call_id": "old", "content": "seeded result"}]}},
            {"source": "agent", "message": [{"type": "text", "text": "seeded answer"}]},
        ]);
        lab.write("before.json", json!({"steps": steps}).to_string());
        let mut eval = json!({
            "model": "own/m",
            "system": format!("system {AWKWARD}"),
            "dataset": [{"input": format!("--input {AWKWARD}")}],
            "sandbox": sandbox,
            "agent": {
                "name": format!("{}@{}", self.name, self.version),
                "user": user,
                "env": {"GIVEN": "by the eval"},
                "mcp_servers": {"zoo": {"command": "python3", "args": ["/srv/server.py", format!("tool {AWKWARD}")]}},
                "skills": "/srv/skills",
                "trajectory": "before.json",
            },
            "scorers": {"ok": {"type": "command", "run": "grep -qx 'by the eval' /tmp/given && ls /tmp/read-only"}},
        });
        eval["sandbox"]["files"] = json!({
            "/srv/server.py": MCP_SERVER,
            "/srv/skills/knots/SKILL.md": "---\nname: knots\ndescription: How to tie a bowline\n---\nSlowly.\n",
        });
        let trial = lab.trial(eval);
        assert_eq!(trial.outcome.scores["ok"].value, Some(1.), "{trial:#?}");
        assert_eq!(trial.outcome.output, ANSWER);

        let request = model.last_request();
        let awkward = ["system", "--input", "tool", "seeded question"].map(|word| format!("{word} {AWKWARD}"));
        let plain = ["look_up_zebras", "How to tie a bowline", "seeded call", "seeded result", "seeded answer"];
        for text in awkward.iter().map(String::as_str).chain(plain) {
            assert!(request.contains(json!(text).to_string().trim_matches('"')), "no `{text}` in {request}");
        }
    }
}

#[test]
fn codex_solves_a_harbor_task() {
    CODEX.solves_a_harbor_task();
}

#[test]
fn claude_code_solves_a_harbor_task() {
    CLAUDE.solves_a_harbor_task();
}

#[test]
fn codex_takes_all_that_an_eval_gives_as_another_user() {
    CODEX.takes_all_that_an_eval_gives(json!({"image": test_image()}), Some("nobody"));
}

#[test]
fn claude_code_takes_all_that_an_eval_gives_with_no_image() {
    CLAUDE.takes_all_that_an_eval_gives(json!({}), None);
}

#[test]
fn validate_refuses_what_an_agent_cannot_take() {
    let lab = Lab::new();
    let refusal = |agent: Value, flags: &[&str]| {
        let file = lab.eval(json!({"dataset": [{"input": "Hi"}], "agent": agent}));
        lab.evalq(&[&["validate", file], flags].concat()).exits(2).stderr
    };
    assert!(refusal(json!("codx"), &[]).contains("did you mean `codex`"));
    assert!(refusal(json!("codex"), &["--agent", "codex@"]).contains("--agent"));
    assert!(
        refusal(json!({"name": "codex", "skills": "/s"}), &["--agent", "aider"]).contains("`aider` cannot take skills")
    );
    for name in ["codex", "claude-code@0.2.200", "mini-swe-agent", "openhands", "aider"] {
        let file = lab.eval(json!({"dataset": [{"input": "Hi"}], "system": "Be brief."}));
        lab.evalq(&["validate", file, "--agent", name]).exits(0);
    }
    assert!(!lab.path(".cache").exists());
}
