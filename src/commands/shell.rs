//! `shell`: a new sandbox on this machine, with a trial's files. Those of an earlier turn are rebuilt by a fork that stops
//! there, and is deleted once they are fetched.

use std::io::{self, IsTerminal, Write};

use axum::http::Method;
use evalq_core::checkpoint::Files;
use evalq_core::files::Blob;
use evalq_core::fork::NewFork;
use evalq_core::report::RunStatus;
use evalq_core::saved_sandbox::SavedSandbox;
use evalq_core::trial::{RunId, RunState};
use evalq_worker::sandboxes::{self, Command, NO_TIMEOUT, Program, Sandbox, Sandboxes};
use evalq_worker::{Blobs, Disposition, async_trait, reopen};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;
use tokio::task::block_in_place;

use super::{fork, terminal};
use crate::app::App;
use crate::cli::{Capacity, ShellArgs, TrialArgs};
use crate::client::{ApiCall, Client};
use crate::display::{self, progress};
use crate::exit::{Exit, Failure, Outcome};
use crate::signals;

/// Of each of a command's two streams.
const MAX_OUTPUT: usize = 256 << 20;

pub async fn shell(app: &App, arguments: ShellArgs) -> Outcome {
    let sandboxes = Sandboxes::new("shell", app.embedded_policy(), app.settings.runtime());
    let interrupted = signals::stop_requested()?;
    let outcome = async {
        let sandbox = open(app, &sandboxes, &arguments).await?;
        let exit = match arguments.command.as_slice() {
            [] if io::stdin().is_terminal() && io::stdout().is_terminal() => {
                display::inform("This is a new sandbox with the files of the trial. Nothing done here is kept.");
                interrupted.run_until_cancelled(terminal::attach(&sandbox)).await
            }
            words => interrupted.run_until_cancelled(run(&sandbox, words)).await,
        };
        match exit.transpose()? {
            Some(sandboxes::Exit::Code(code)) => Ok(Exit::Passed(code as u8)),
            Some(sandboxes::Exit::NotStarted(why)) => Err(Failure { exit: Exit::Passed(127), message: why }),
            Some(sandboxes::Exit::TimedOut) | None => Ok(Exit::Passed(130)),
        }
    };
    let outcome = outcome.await;
    sandboxes.drain().await;
    outcome
}

async fn open(app: &App, sandboxes: &Sandboxes, arguments: &ShellArgs) -> Result<Sandbox, Failure> {
    let ShellArgs { trial: TrialArgs { run, sample, epoch }, turn, pass_env, .. } = arguments;
    let client = app.client().await?;
    let run = client.status(run).await?.id;
    let Some(turn) = *turn else { return Trial { client, run, sample, epoch: *epoch }.open(sandboxes, pass_env).await };

    let new = NewFork { sample: sample.clone(), epoch: Some(*epoch), turn, stop: true, ..NewFork::default() };
    // The highest priority, since the user is waiting at a terminal.
    let fork = fork::start(app, &run.0, &new, Some(i32::MAX), Capacity::default()).await?;
    let trial = Trial { client: client.clone(), run: fork.id.clone(), sample, epoch: 1 };
    let opened = async {
        check_rebuilt(&progress::follow(&client, std::slice::from_ref(&fork.id)).await?[0])?;
        trial.open(sandboxes, pass_env).await
    };
    let opened = signals::stop_requested()?.run_until_cancelled_owned(opened).await;
    drop(client.send(&ApiCall::post(&["runs", &fork.id.0, "cancel"])).await?);
    drop(client.send(&ApiCall::new(Method::DELETE, &["runs", &fork.id.0])).await?);
    opened.unwrap_or_else(|| Err(Failure { exit: Exit::Passed(130), message: String::new() }))
}

fn check_rebuilt(fork: &RunStatus) -> Result<(), Failure> {
    fork.notes.iter().for_each(|note| display::note(note));
    if fork.state == RunState::Completed && fork.trials.errored == 0 {
        return Ok(());
    }
    let why = fork.problems.first().or(fork.reason.as_ref()).map_or("it was cancelled", String::as_str);
    Err(Failure::service(format!("that turn's files cannot be rebuilt: {why}")))
}

/// With no words, the commands come on standard input.
async fn run(sandbox: &Sandbox, words: &[String]) -> Result<sandboxes::Exit, Failure> {
    let text = match words {
        [] => block_in_place(|| io::read_to_string(io::stdin())).map_err(Failure::bad_input)?,
        [line] => line.clone(),
        words => shlex::try_join(words.iter().map(String::as_str)).map_err(Failure::bad_input)?,
    };
    let command = Command { timeout: NO_TIMEOUT, max_output: MAX_OUTPUT, ..Command::new(Program::LoginShell(text)) };
    let done = sandbox.exec(command).await.map_err(Failure::service)?;
    for (stream, out) in [(&done.stdout, &mut io::stdout() as &mut dyn Write), (&done.stderr, &mut io::stderr())] {
        [&stream.head, &stream.tail].into_iter().try_for_each(|bytes| out.write_all(bytes))?;
        out.flush()?;
        if stream.omitted > 0 {
            return Err(Failure::service(format!(
                "the output is over {} MiB, so its middle is left out",
                MAX_OUTPUT >> 20
            )));
        }
    }
    Ok(done.exit)
}

struct Trial<'a> {
    client: Client,
    run: RunId,
    sample: &'a str,
    epoch: u32,
}

impl Trial<'_> {
    async fn open(&self, sandboxes: &Sandboxes, passed: &[String]) -> Result<Sandbox, Failure> {
        let query = (("sample", self.sample), ("epoch", self.epoch));
        let saved: SavedSandbox =
            self.client.json(ApiCall::get(&["runs", &self.run.0, "sandbox"]).query(query)).await?;
        if !saved.is_final {
            display::note("the agent did not finish, so these are the files of its last checkpoint, or of its start");
        }
        if matches!(saved.files, Files::Saved { whole: false, .. }) {
            display::note("the agent's processes, and what its services held, are not brought back");
        }
        for name in saved.spec.pass_env.iter().filter(|name| !passed.contains(name)) {
            display::note(&format!("{name} is empty here, unless you give --pass-env {name}"));
        }
        reopen(&saved, sandboxes, self, passed).await.map_err(|error| match error.disposition() {
            Disposition::Retry => Failure::service(error),
            _ => Failure::bad_input(format!("the trial's sandbox cannot be started: {error}")),
        })
    }

    async fn download(&self, asset: Option<&str>) -> anyhow::Result<TempPath> {
        let (path, query) = (
            ["runs", &self.run.0, "sandbox", "blob"],
            (("sample", self.sample), ("epoch", self.epoch), ("asset", asset)),
        );
        let content = self.client.stream(ApiCall::get(&path).query(query)).await;
        let (file, path) = NamedTempFile::with_prefix("evalq-")?.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        tokio::io::copy_buf(&mut content.map_err(|failure| anyhow::anyhow!(failure.message))?, &mut file).await?;
        file.flush().await?;
        Ok(path)
    }
}

#[async_trait]
impl Blobs for Trial<'_> {
    async fn asset(&self, blob: &Blob) -> anyhow::Result<TempPath> {
        self.download(Some(&blob.hash)).await
    }

    async fn snapshot(&self, _: &Blob) -> anyhow::Result<TempPath> {
        self.download(None).await
    }
}
