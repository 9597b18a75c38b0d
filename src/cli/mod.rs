//! The commands.

mod flags;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use evalq_coordinator::BudgetChange;
use evalq_coordinator::export::{ExportFormat, GridFormat};
use evalq_core::plan::Budget;

pub use self::flags::{Capacity, EvalArgs, ForkArgs, SafetyArgs, ShellArgs, SourceArgs, TrialArgs};

const RUN: &str = "A run's id, the start of one, or `latest`";
const SERVICES: &str = "It needs EVALQ_DATABASE_URL (Postgres), EVALQ_AMQP_URL (RabbitMQ) and EVALQ_REDIS_URL.";
const AFTER_HELP: &str = "\
Example:
  evalq init my-eval && evalq run my-eval/eval.yaml

A RUN is a run's id, the start of one, or `latest`. With EVALQ_SERVER set, commands talk to that coordinator.

Exit codes:
  0  Success
  1  The run has errored or unscored trials or a failed metric, was cancelled, or is paused
  2  Bad input or usage
  3  A service could not be reached, or refused the request
  4  The eval's `require` was missed";

/// Runs evaluations of language models and agents, on a laptop or on a fleet.
#[derive(Parser)]
#[command(name = "evalq", version, after_help = AFTER_HELP, max_term_width = 120)]
pub struct Cli {
    /// Print one JSON value on standard output
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a working eval to start from
    #[command(after_help = "Example:\n  evalq init my-eval")]
    Init {
        /// The folder to write it in
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Check an eval and its dataset, with no service and nothing stored
    #[command(after_help = "Example:\n  evalq validate eval.yaml")]
    Validate(EvalArgs),
    /// Run an eval and print its summary
    #[command(after_help = "Example:\n  evalq run eval.yaml --model openai/gpt-6-luna --limit 20")]
    Run {
        #[command(flatten)]
        eval: EvalArgs,
        #[command(flatten)]
        capacity: Capacity,
        /// Refuse a sweep, for the Python client's `run`
        #[arg(long, hide = true)]
        one_run: bool,
    },
    /// Send an eval to the cluster without waiting for it
    #[command(after_help = "Example:\n  EVALQ_SERVER=http://127.0.0.1:7700 evalq submit eval.yaml")]
    Submit(EvalArgs),
    /// Wait for a run to end and print its summary
    #[command(after_help = "Example:\n  evalq wait latest")]
    Wait(RunArg),
    /// List runs, newest first
    #[command(after_help = "Example:\n  evalq runs --limit 5")]
    Runs {
        /// How many to list [default: 30, or all with --json]
        #[arg(long)]
        limit: Option<usize>,
    },
    /// Print a run's state and scores
    #[command(after_help = "Example:\n  evalq status latest --json")]
    Status {
        #[arg(help = RUN)]
        run: String,
        /// Print the eval as it ran instead, as JSON
        #[arg(long)]
        eval: bool,
    },
    /// Print every trial of a run as JSON Lines
    #[command(after_help = "Example:\n  evalq results latest | jq -r 'select(.error) | .sample_id'")]
    Results {
        #[arg(help = RUN)]
        run: String,
        /// Print each trial as it finishes, until the run ends or pauses
        #[arg(long, short)]
        follow: bool,
        /// Give each line a `cursor`, and start after this one; 0 is the beginning
        #[arg(long, value_name = "CURSOR", requires = "follow")]
        after: Option<u32>,
    },
    /// Print a sample's transcript and scores
    #[command(after_help = "Example:\n  evalq show latest 7")]
    Show {
        #[arg(help = RUN)]
        run: String,
        /// The sample's id
        #[arg(allow_negative_numbers = true)]
        sample: String,
        /// Only this epoch, from 1
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        epoch: Option<u32>,
    },
    /// List or fetch what a trial's agent changed, and its verifier's logs
    #[command(after_help = "Example:\n  evalq files latest 7 --output trial-7")]
    Files {
        #[command(flatten)]
        trial: TrialArgs,
        /// Write them to this folder, under their paths in the sandbox
        #[arg(long, short, value_name = "DIR")]
        output: Option<PathBuf>,
    },
    /// Open a shell on a trial's files, in a new sandbox on this machine
    #[command(after_help = "Example:\n  evalq shell latest 7 --turn 12 -- git diff")]
    Shell(ShellArgs),
    /// Start a new run from one of a trial's turns, with its files at that turn
    #[command(after_help = "Example:\n  evalq fork latest 7 --turn 12 --epochs 5 --say 'Run the tests first.'")]
    Fork {
        #[command(flatten)]
        fork: ForkArgs,
        #[command(flatten)]
        capacity: Capacity,
    },
    /// Test whether two runs differ, sample by sample
    #[command(after_help = "Example:\n  evalq compare 3f2a latest")]
    Compare {
        /// The run to compare against: an id, the start of one, or `latest`
        a: String,
        /// The other run. Differences are B minus A
        b: String,
    },
    /// Print a table of evals by models, with standard errors and paired tests
    #[command(after_help = "Example:\n  evalq table 3f2a 9c41 77b0 --format latex")]
    Table {
        #[arg(help = RUN, required = true, value_name = "RUN")]
        runs: Vec<String>,
        /// Only this score or metric; repeat it for more
        #[arg(long, value_name = "NAME")]
        score: Vec<String>,
        /// text, markdown, csv, latex or json
        #[arg(long, default_value = "text", value_parser = flags::grid_format)]
        format: GridFormat,
    },
    /// Work out a control protocol's safety and usefulness
    #[command(after_help = "Example:\n  evalq safety 3f2a 9c41 --audit 2")]
    Safety(SafetyArgs),
    /// Write a run to a file for another program
    #[command(after_help = "Example:\n  evalq export latest --format inspect --output run.eval")]
    Export {
        #[arg(help = RUN)]
        run: String,
        /// csv, parquet, inspect or atif [default: by the output's extension, else csv]
        #[arg(long)]
        format: Option<ExportFormat>,
        /// The file to write, a folder for atif, or - for standard output [default: named after the run]
        #[arg(long, short)]
        output: Option<PathBuf>,
    },
    /// Score a run's transcripts again with an eval's scorers, as a new run
    #[command(after_help = "Example:\n  evalq rescore latest eval.yaml")]
    Rescore {
        #[arg(help = RUN)]
        run: String,
        #[command(flatten)]
        source: SourceArgs,
        #[command(flatten)]
        capacity: Capacity,
    },
    /// Stop a run's trials at their next turn
    #[command(after_help = "Example:\n  evalq pause latest")]
    Pause(RunArg),
    /// Continue a run that was paused or killed
    #[command(after_help = "Example:\n  evalq resume latest --budget tokens=50000000")]
    Resume {
        #[arg(help = RUN)]
        run: String,
        /// The run's new total: tokens=N, cost=N, or both with a comma
        #[arg(long, value_name = "tokens=N,cost=N", value_parser = flags::budget)]
        budget: Option<BudgetChange>,
        #[command(flatten)]
        capacity: Capacity,
    },
    /// Run a run's errored trials again, and score its unscored ones again
    #[command(after_help = "Example:\n  evalq retry latest")]
    Retry {
        #[arg(help = RUN)]
        run: String,
        #[command(flatten)]
        capacity: Capacity,
    },
    /// Change a run's priority among its owner's runs
    #[command(after_help = "Example:\n  evalq priority latest 5")]
    Priority {
        #[arg(help = RUN)]
        run: String,
        /// The trials of a higher priority start first. A run starts with 0
        #[arg(allow_negative_numbers = true)]
        priority: i32,
    },
    /// End a run permanently, keeping its finished trials
    #[command(after_help = "Example:\n  evalq cancel 3f2a")]
    Cancel(RunArg),
    /// Delete a run with its transcripts and files
    #[command(after_help = "Example:\n  evalq delete 3f2a")]
    Delete(RunArg),
    /// Push or list the tools that evals share
    #[command(subcommand, after_help = "Example:\n  evalq tools push tools.yaml")]
    Tools(ToolsCommand),
    /// Manage a cluster's tokens and their spending limits, as its operator
    #[command(subcommand, after_help = "Example:\n  evalq tokens create research --limit cost=500")]
    Tokens(TokensCommand),
    /// Serve the web pages over the local runs
    #[command(after_help = "Example:\n  evalq view --listen 127.0.0.1:7701")]
    View {
        /// The address to serve on [default: a free port on 127.0.0.1]
        #[arg(long)]
        listen: Option<SocketAddr>,
    },
    /// Serve a cluster's API and web pages, and keep its queue filled
    #[command(after_help = format!("{SERVICES}\n\nExample:\n  evalq coordinator --listen 127.0.0.1:7700"))]
    Coordinator {
        /// The address to serve on [default: EVALQ_LISTEN, else 127.0.0.1:7700]
        #[arg(long)]
        listen: Option<String>,
    },
    /// Run a cluster's trials
    #[command(after_help = format!("{SERVICES}\n\nExample:\n  evalq worker --concurrency 256"))]
    Worker(Capacity),
    /// List a cluster's live workers and their trials
    #[command(after_help = "Example:\n  evalq workers")]
    Workers,
    /// Say what is missing on this machine, and how to fix it
    #[command(after_help = "Example:\n  evalq doctor")]
    Doctor,
    /// Print the eval file's JSON Schema, for editors
    #[command(after_help = "Example:\n  evalq schema > eval.schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(evalq completions bash)")]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

#[derive(clap::Args)]
pub struct RunArg {
    #[arg(help = RUN)]
    pub run: String,
}

#[derive(Subcommand)]
pub enum ToolsCommand {
    /// Store a file's tools; one that has changed gets the next version
    #[command(after_help = "Example:\n  evalq tools push tools.yaml")]
    Push {
        /// A YAML, JSON or TOML map from each key to its definition
        file: PathBuf,
    },
    /// List the latest version of every tool
    #[command(after_help = "Example:\n  evalq tools list")]
    List,
}

#[derive(Subcommand)]
pub enum TokensCommand {
    /// Make a token and print it. It cannot be shown again
    #[command(after_help = "Example:\n  evalq tokens create research --limit cost=500")]
    Create {
        /// Whose it is. Its runs have this as their owner
        name: String,
        /// Pause its runs when all of them together have spent this much
        #[arg(long, value_name = "tokens=N,cost=N", value_parser = flags::run_budget)]
        limit: Option<Budget>,
    },
    /// List the tokens, with their limits and what they have spent
    #[command(after_help = "Example:\n  evalq tokens list")]
    List,
    /// Replace a token's spending limit
    #[command(after_help = "Example:\n  evalq tokens limit research tokens=2e9,cost=800")]
    Limit {
        /// The token's name
        name: String,
        /// The new total, counting what is spent: tokens=N, cost=N, both with a comma, or none
        #[arg(value_parser = flags::spending_limit)]
        limit: Budget,
    },
    /// End a token, with its sessions and open requests. Its runs go on
    #[command(after_help = "Example:\n  evalq tokens revoke research")]
    Revoke {
        /// The token's name
        name: String,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example_and_explains_its_arguments() {
        fn check(command: &clap::Command) {
            assert!(command.get_after_help().is_some_and(|help| help.to_string().contains("evalq ")), "{command}");
            assert!(command.get_arguments().all(|argument| argument.get_help().is_some()), "{command}");
            command.get_subcommands().for_each(check);
        }
        check(&Cli::command());
        Cli::command().debug_assert();
    }
}
