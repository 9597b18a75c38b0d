//! A user's folder with an `evalq.toml` that points at a stand-in model, and the commands that the user types there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use evalq_core::report::RunStatus;
use evalq_core::trial::TrialRecord;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::model::Model;
use super::process::Process;

pub const API_KEY: &str = "sk-lab-7d41e0c9b2";

const EVALQ: &str = env!("CARGO_BIN_EXE_evalq");
/// All that the binary sees of the developer's environment.
const INHERITED: [&str; 3] = ["PATH", "TMPDIR", "DOCKER_HOST"];
const LOG_LINES_SHOWN: usize = 30;

pub struct Lab {
    /// The provider `mock`.
    pub model: Model,
    folder: TempDir,
    logs: TempDir,
    env: Mutex<BTreeMap<String, String>>,
    spawned: AtomicUsize,
}

impl Lab {
    pub fn new() -> Self {
        Self::with_settings("")
    }

    /// `settings` follows `[providers.mock]` in `evalq.toml`, so it can add keys to that table, and then other tables.
    pub fn with_settings(settings: &str) -> Self {
        let folder = || TempDir::with_prefix("evalq-lab-").unwrap();
        let inherited = INHERITED.into_iter().filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
        let env = Mutex::new(inherited.collect());
        let lab = Self { model: Model::start(), folder: folder(), logs: folder(), env, spawned: 0.into() };
        lab.set_env("HOME", lab.folder.path().display());
        lab.set_env("EVALQ_SANDBOX_DIR", super::sandboxes::SANDBOX_DIR);
        lab.set_env("MOCK_API_KEY", API_KEY);
        let provider =
            format!("api = 'openai-chat'\nbase_url = '{}'\napi_key_env = 'MOCK_API_KEY'", lab.model.base_url());
        lab.write("evalq.toml", format!("[providers.mock]\n{provider}\n{settings}\n"));
        lab
    }

    /// With this runtime in place of `auto`.
    pub fn on(self, runtime: &str) -> Self {
        self.set_env("EVALQ_SANDBOX_RUNTIME", runtime);
        self
    }

    /// For every command from now on.
    pub fn set_env(&self, name: &str, value: impl ToString) {
        self.env.lock().unwrap().insert(name.into(), value.to_string());
    }

    /// Named agents are then downloaded once for all tests, from the developer's own index.
    pub fn share_installed_agents(&self) {
        self.set_env("XDG_CACHE_HOME", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
        let home = std::env::home_dir().unwrap_or_default();
        self.set_env("PIP_CONFIG_FILE", home.join(".config/pip/pip.conf").display());
        for (name, value) in std::env::vars() {
            let upper = name.to_uppercase();
            if ["PIP_", "UV_", "SSL_CERT_"].iter().any(|start| upper.starts_with(start)) || upper.ends_with("_PROXY") {
                self.set_env(&name, value);
            }
        }
    }

    /// With no time limit, since a first download may take longer than a test waits for anything else.
    pub fn install_agent(&self, name: &str) {
        self.share_installed_agents();
        // This run ends at `install`, before it calls the model.
        let agent = json!({"name": name, "install": "false"});
        let eval = self.eval(json!({"model": "replay/unused", "dataset": [{"input": "Hi"}], "agent": agent}));
        let installed = self.command(&["run", eval]).output().unwrap();
        assert_eq!(installed.status.code(), Some(1), "{}", String::from_utf8_lossy(&installed.stderr));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Of all the files under a folder.
    pub fn bytes_in(&self, folder: impl AsRef<std::path::Path>) -> u64 {
        let entries = fs::read_dir(self.folder.path().join(folder)).unwrap().map(|entry| entry.unwrap().path());
        entries.map(|path| if path.is_dir() { self.bytes_in(path) } else { path.metadata().unwrap().len() }).sum()
    }

    /// Writes an eval and gives its file's name. A name, a model and the scorer `ok` (always 1) are filled in.
    pub fn eval(&self, mut spec: Value) -> &'static str {
        let keys = spec.as_object_mut().unwrap();
        keys.entry("name").or_insert(json!("lab"));
        keys.entry("model").or_insert(json!("mock/script"));
        keys.entry("scorers").or_insert(json!({"ok": {"type": "command", "run": "true"}}));
        self.write("eval.json", spec.to_string());
        "eval.json"
    }

    /// `evalq` with these arguments, to be adjusted and then given to [`Lab::start`].
    pub fn command(&self, args: &[&str]) -> Command {
        self.program(EVALQ, args)
    }

    /// The same for a bash script, which finds `evalq` on its `PATH`.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.program("bash", &["-c", script]);
        let binaries = std::path::Path::new(EVALQ).parent().unwrap().display();
        command.env("PATH", format!("{binaries}:{}", self.env.lock().unwrap()["PATH"]));
        command
    }

    fn program(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).current_dir(&self.folder).env_clear().envs(&*self.env.lock().unwrap());
        command
    }

    /// Starts any program. If the test fails, the end of its stderr is printed.
    pub fn start(&self, command: &mut Command) -> Process {
        let verb = command.get_args().next().unwrap_or_default().to_string_lossy().replace(['/', '.'], "_");
        let log = format!("{:03}-{verb}", self.spawned.fetch_add(1, Ordering::Relaxed));
        Process::spawn(command, &self.logs.path().join(log))
    }

    /// Starts `evalq`: `lab.evalq(&["validate", file]).exits(2).stderr`.
    pub fn evalq(&self, args: &[&str]) -> Process {
        self.start(&mut self.command(args))
    }

    /// What a command that succeeds prints with `--json`.
    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self, args: &[&str]) -> T {
        self.evalq(&[args, &["--json"]].concat()).exits(0).json()
    }

    #[track_caller]
    pub fn run(&self, spec: Value, flags: &[&str]) -> RunStatus {
        self.start_run(spec, flags).exits(0).json()
    }

    /// For a run that is interrupted, or is expected to fail: `lab.start_run(spec, &[]).exits(1).json()`.
    pub fn start_run(&self, spec: Value, flags: &[&str]) -> Process {
        self.evalq(&[&["run", self.eval(spec), "--json"], flags].concat())
    }

    #[track_caller]
    pub fn submit(&self, spec: Value) -> RunStatus {
        self.json(&["submit", self.eval(spec)])
    }

    #[track_caller]
    pub fn wait(&self, run: &RunStatus) -> RunStatus {
        self.json(&["wait", &run.id.0])
    }

    /// The run as it is now, whatever its state.
    #[track_caller]
    pub fn status(&self, run: &RunStatus) -> RunStatus {
        self.evalq(&["status", &run.id.0, "--json"]).answers().json()
    }

    #[track_caller]
    pub fn results(&self, run: &RunStatus) -> Vec<TrialRecord> {
        let lines = self.evalq(&["results", &run.id.0]).answers().stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Runs an eval of one trial.
    #[track_caller]
    pub fn trial(&self, spec: Value) -> TrialRecord {
        let [trial] = self.results(&self.run(spec, &[])).try_into().expect("one trial");
        trial
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for log in stderr_files(&self.logs) {
            let bytes = fs::read(&log).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let end: Vec<_> = text.lines().skip(text.lines().count().saturating_sub(LOG_LINES_SHOWN)).collect();
            if !end.is_empty() {
                eprintln!("--- {}\n{}", log.file_name().unwrap_or_default().display(), end.join("\n"));
            }
        }
    }
}

fn stderr_files(logs: &TempDir) -> BTreeSet<PathBuf> {
    let files = fs::read_dir(logs).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "err")).collect()
}
