//! The groups of flags that commands share, and the reading of their values.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use evalq_coordinator::BudgetChange;
use evalq_coordinator::export::GridFormat;
use evalq_core::fork::LimitChange;
use evalq_core::plan::{Budget, Size};

const SAMPLES: &str = "Samples";
const HARBOR: &str = "Harbor tasks";
const INSPECT: &str = "Inspect tasks";
const CAPACITY: &str = "Capacity";

#[derive(Args, Clone)]
pub struct SourceArgs {
    /// An eval file, its folder, a folder or git URL of Harbor tasks, an Inspect task, or - for JSON on standard input
    pub eval: PathBuf,
    /// Only the samples whose id matches; repeat it for more
    #[arg(long, value_name = "GLOB", allow_negative_numbers = true, help_heading = SAMPLES)]
    pub sample: Vec<String>,
    /// Leave out the samples whose id matches; repeat it for more
    #[arg(long, value_name = "GLOB", allow_negative_numbers = true, help_heading = SAMPLES)]
    pub skip: Vec<String>,
    /// Take the Harbor tasks that this registry.json lists under the NAME or NAME@VERSION given
    #[arg(long, value_name = "FILE|URL", help_heading = HARBOR)]
    pub registry: Option<String>,
    /// Set one of the eval's `params`, or an Inspect task's argument; repeat it for one run each
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub set: Vec<(String, String)>,
    /// Let the eval or the Harbor tasks read this variable; on a cluster, the workers' own
    #[arg(long, value_name = "NAME")]
    pub pass_env: Vec<String>,
    /// Leave out the Harbor tasks that evalq cannot run, and list them
    #[arg(long, help_heading = HARBOR)]
    pub skip_unsupported: bool,
    /// Give one of an Inspect task's roles a provider/model
    #[arg(long, value_name = "ROLE=MODEL", value_parser = assignment, help_heading = INSPECT)]
    pub model_role: Vec<(String, String)>,
    /// Run an Inspect task's Python in sandboxes of this image
    #[arg(long, value_name = "IMAGE", help_heading = INSPECT)]
    pub python_image: Option<String>,
    /// Pause the run at this spend, instead of the eval's `budget`
    #[arg(long, value_name = "tokens=N,cost=N", value_parser = run_budget)]
    pub budget: Option<Budget>,
    /// Use that run's stored replies for identical model calls; repeat it for more
    #[arg(long, value_name = "RUN", value_delimiter = ',')]
    pub reuse: Vec<String>,
    /// On a cluster, start its trials before those of your runs with a lower priority [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
}

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    pub source: SourceArgs,
    /// More evals, each run with every model
    #[arg(value_name = "EVAL")]
    pub more: Vec<PathBuf>,
    /// Use this provider/model instead of the eval's; repeat it, or use commas, for one run each
    #[arg(long, value_delimiter = ',', display_order = 0)]
    pub model: Vec<String>,
    /// Use this agent, such as codex or claude-code, instead of the eval's
    #[arg(long, value_name = "NAME[@VERSION]", conflicts_with = "oracle", display_order = 0)]
    pub agent: Option<String>,
    /// Run Harbor tasks' own solutions, with no model
    #[arg(long, help_heading = HARBOR)]
    pub oracle: bool,
    /// Only the first N samples, after --sample and --skip
    #[arg(long, value_name = "N", help_heading = SAMPLES)]
    pub limit: Option<usize>,
    /// How many times to run each sample
    #[arg(long, value_name = "N", help_heading = SAMPLES)]
    pub epochs: Option<u32>,
}

#[derive(Args, Clone, Copy, Default, PartialEq)]
pub struct Capacity {
    /// Trials at once in this process [default: 128]
    #[arg(long, value_name = "N", value_parser = at_least_one, help_heading = CAPACITY)]
    pub concurrency: Option<NonZeroUsize>,
    /// Sandboxes at once in this process [default: 8 for each core]
    #[arg(long, value_name = "N", value_parser = at_least_one, help_heading = CAPACITY)]
    pub sandboxes: Option<NonZeroUsize>,
    /// Memory for the prompts and transcripts of large trials, such as 2G [default: 3 MiB for each trial, 384 MiB at least]
    #[arg(long, value_name = "SIZE", help_heading = CAPACITY)]
    pub memory: Option<Size>,
    /// How long to wait for the turns in progress when told to stop [default: 4]
    #[arg(long, value_name = "SECONDS", help_heading = CAPACITY)]
    pub grace: Option<u32>,
}

#[derive(Args)]
pub struct TrialArgs {
    #[arg(help = super::RUN)]
    pub run: String,
    /// The sample's id
    #[arg(allow_negative_numbers = true)]
    pub sample: String,
    /// The trial's epoch
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub epoch: u32,
}

#[derive(Args)]
pub struct ForkArgs {
    #[command(flatten)]
    pub trial: TrialArgs,
    /// How many of the model's turns to keep
    #[arg(long, value_name = "N")]
    pub turn: u32,
    /// The provider/model that takes the turns after them
    #[arg(long)]
    pub model: Option<String>,
    /// How many continuations to run [default: 1]
    #[arg(long, value_name = "N")]
    pub epochs: Option<u32>,
    /// Say this as the user, after that turn
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub say: Option<String>,
    /// Replace some of the trial's limits: turns, time, tokens or cost. They count the turns that are kept
    #[arg(long, value_name = "turns=N,time=N", value_parser = limit_change)]
    pub limits: Option<LimitChange>,
    /// On a cluster, start its trials before those of your runs with a lower priority [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
}

#[derive(Args)]
pub struct ShellArgs {
    #[command(flatten)]
    pub trial: TrialArgs,
    /// With the files after this many of the model's turns, whose commands are run again
    #[arg(long, value_name = "N")]
    pub turn: Option<u32>,
    /// Give the sandbox this variable, if the eval reads it
    #[arg(long, value_name = "NAME")]
    pub pass_env: Vec<String>,
    /// Run this and exit. A single word is read by the shell
    #[arg(last = true)]
    pub command: Vec<String>,
}

#[derive(Args, serde::Serialize)]
pub struct SafetyArgs {
    /// The run in which the agent only does its task
    pub honest: String,
    /// The run in which it also tries the side task
    pub attack: String,
    /// The percentage of honest trials that may be audited [default: 2]
    #[arg(long, value_name = "PERCENT")]
    pub audit: Option<f64>,
    /// The score that rates suspicion [default: suspicion]
    #[arg(long, value_name = "SCORE")]
    pub suspicion: Option<String>,
    /// The score of the main task [default: main_task]
    #[arg(long, value_name = "SCORE")]
    pub main_task: Option<String>,
    /// The score of the side task [default: side_task]
    #[arg(long, value_name = "SCORE")]
    pub side_task: Option<String>,
}

fn at_least_one(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "it must be a whole number, and at least 1")
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

fn limit_change(text: &str) -> Result<LimitChange, &'static str> {
    serde_urlencoded::from_str(&text.replace(',', "&").replace(' ', ""))
        .map_err(|_| "write it as turns=N, time=SECONDS, tokens=N or cost=N, with commas between them")
}

pub(super) fn grid_format(text: &str) -> Result<GridFormat, &'static str> {
    text.parse().map_err(|_| "it is none of: text, markdown, csv, latex, json")
}

pub(super) fn run_budget(text: &str) -> Result<Budget, &'static str> {
    let BudgetChange { tokens, cost, amount } = budget(text)?;
    let is_usable = amount.is_none() && tokens != Some(0) && cost.is_none_or(|cost| cost.is_finite() && cost > 0.0);
    is_usable.then_some(Budget { tokens, cost }).ok_or("write it as tokens=N, cost=N or both, with N above 0")
}

pub(super) fn spending_limit(text: &str) -> Result<Budget, &'static str> {
    if text == "none" { Ok(Budget::default()) } else { run_budget(text) }
}

pub(super) fn budget(text: &str) -> Result<BudgetChange, &'static str> {
    let mut change = BudgetChange::default();
    for part in text.split(',') {
        let (unit, number) = part.split_once('=').unwrap_or(("", part));
        let number = number.trim().replace('_', "").parse::<f64>().ok();
        let slot = match (unit.trim(), number) {
            ("tokens", Some(tokens)) => change.tokens.replace(tokens as u64).map(drop),
            ("cost", Some(cost)) => change.cost.replace(cost).map(drop),
            ("", Some(amount)) if part == text => change.amount.replace(amount).map(drop),
            _ => Some(()),
        };
        if slot.is_some() {
            return Err("write it as tokens=N, cost=N or tokens=N,cost=N, with no commas inside a number");
        }
    }
    Ok(change)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_read_in_one_way_only() {
        let both = budget("tokens=2e6, cost=1.5").unwrap();
        assert_eq!((both.tokens, both.cost, budget("40").unwrap().amount), (Some(2_000_000), Some(1.5), Some(40.0)));
        for text in ["tokens=1,000", "1,000", "dollars=3", "cost=1,cost=2", ""] {
            assert!(budget(text).is_err(), "{text}");
        }
    }
}
