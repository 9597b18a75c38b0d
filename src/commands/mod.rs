//! One function for each command.

mod doctor;
mod export;
mod files;
mod fork;
mod init;
mod inspect;
mod prepare;
mod read;
mod run;
mod serve;
mod shell;
mod steer;
mod terminal;
mod tokens;
mod tools;
mod unpack;
mod validate;

use clap::CommandFactory;
use evalq_backends::telemetry;
use evalq_worker::Registry;

use crate::app::App;
use crate::cli::{Cli, Command, RunArg, ToolsCommand};
use crate::display;
use crate::exit::{Exit, Failure, Outcome};

pub async fn execute(Cli { json, command }: Cli, registry: Registry) -> Outcome {
    let app = || App::load(registry.clone(), json);
    if matches!(command, Command::Coordinator { .. } | Command::Worker(_)) {
        // Before telemetry, whose certificates take a while to load.
        crate::signals::stop_requested()?;
    }
    let (service, serve_metrics) = match command {
        Command::Coordinator { .. } => ("evalq-coordinator", true),
        Command::Worker(_) => ("evalq-worker", app()?.settings.metrics_listen.is_some()),
        _ => ("evalq", false),
    };
    let telemetry = telemetry::init(service, serve_metrics).map_err(Failure::bad_input)?;
    let outcome = dispatch(command, json, app).await;
    telemetry.shutdown().await;
    outcome
}

/// The settings are read only by the commands that use them.
async fn dispatch(command: Command, json: bool, app: impl Fn() -> Result<App, Failure>) -> Outcome {
    match command {
        Command::Init { dir } => init::init(&dir, json),
        Command::Validate(eval) => validate::validate(&app()?, eval).await,
        Command::Run { eval, capacity, one_run } => run::run(&app()?, eval, capacity, one_run).await,
        Command::Submit(eval) => run::submit(&app()?, eval).await,
        Command::Wait(RunArg { run }) => run::wait(&app()?, &run).await,
        Command::Rescore { run, source, capacity } => run::rescore(&app()?, &run, source, capacity).await,
        Command::Runs { limit } => read::runs(&app()?, limit).await,
        Command::Status { run, eval: false } => read::status(&app()?, &run).await,
        Command::Status { run, eval: true } => read::eval(&app()?, &run).await,
        Command::Table { runs, score, format } => read::table(&app()?, &runs, &score, format).await,
        Command::Results { run, follow: false, .. } => read::results(&app()?, &run).await,
        Command::Results { run, after, .. } => read::follow(&app()?, &run, after).await,
        Command::Show { run, sample, epoch } => read::show(&app()?, &run, &sample, epoch).await,
        Command::Files { trial, output } => files::files(&app()?, &trial.run, &trial.sample, trial.epoch, output).await,
        Command::Shell(shell) => shell::shell(&app()?, shell).await,
        Command::Fork { fork, capacity } => fork::fork(&app()?, fork, capacity).await,
        Command::Compare { a, b } => read::compare(&app()?, &a, &b).await,
        Command::Safety(runs) => read::safety(&app()?, &runs).await,
        Command::Export { run, format, output } => export::export(&app()?, &run, format, output).await,
        Command::Workers => read::workers(&app()?).await,
        Command::Pause(RunArg { run }) => steer::stop(&app()?, &run, "pause").await,
        Command::Cancel(RunArg { run }) => steer::stop(&app()?, &run, "cancel").await,
        Command::Resume { run, budget, capacity } => {
            steer::continue_run(&app()?, &run, "resume", budget, capacity).await
        }
        Command::Retry { run, capacity } => steer::continue_run(&app()?, &run, "retry", None, capacity).await,
        Command::Priority { run, priority } => steer::priority(&app()?, &run, priority).await,
        Command::Delete(RunArg { run }) => steer::delete(&app()?, &run).await,
        Command::Tools(ToolsCommand::Push { file }) => tools::push(&app()?, &file).await,
        Command::Tools(ToolsCommand::List) => tools::list(&app()?).await,
        Command::Tokens(command) => tokens::tokens(&app()?, command).await,
        Command::View { listen } => serve::view(&app()?, listen).await,
        Command::Coordinator { listen } => serve::coordinator(&app()?, listen).await,
        Command::Worker(capacity) => serve::worker(&app()?, capacity).await,
        Command::Doctor => doctor::doctor(app(), json).await,
        Command::Schema => display::print(&format!("{:#}", evalq_evalfile::spec::json_schema())).map(|()| Exit::Fine),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "evalq", &mut script);
            display::print(&String::from_utf8_lossy(&script)).map(|()| Exit::Fine)
        }
    }
}
