//! What an eval may say, but is more often a slip that changes its scores. It gets a note, or a fault where it cannot
//! have been meant.

use std::path::Path;

use super::Submission;
use crate::dataset::{Problem, mentions};
use crate::faults::excerpt;
use crate::sample::STATE_NAMES;
use crate::spec::{Eval, FileSource, Files, SandboxSpec, ScorerSpec};
use crate::template::has_templates;

/// Commands that were written as if they were templates.
pub(super) fn templates_in_commands(eval: &Eval) -> Vec<String> {
    let is_name =
        |tag: &str| tag.trim().split('.').all(|word| word.starts_with(char::is_alphabetic) && !word.contains(' '));
    let note = |Command { key, text, .. }: Command| {
        let mut tags = text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0));
        let tag = excerpt(tags.find(|tag| mentions(tag, &STATE_NAMES) || is_name(tag))?);
        Some(format!(
            "`{}` is never a template, so the shell gets `{{{{{tag}}}}}` as it stands; pass data in `env`, `stdin` or \
             `files`, and read a tool's argument from `$EVALQ_ARG_name`",
            excerpt(&key.join("."))
        ))
    };
    commands(eval).into_iter().filter_map(note).collect()
}

/// Commands that run a file beside the eval, which no sandbox sees. They would fail in every trial, and score 0.
pub(super) fn unsent_programs(eval: &Eval, folder: &Path) -> Result<Vec<String>, Problem> {
    let mut notes = Vec::new();
    for Command { key, text, sandbox, files } in commands(eval) {
        let Some(program) = program_of(text).filter(|program| folder.join(program).is_file()) else { continue };
        let name = program.rsplit('/').next().unwrap_or(program);
        let mut files = sandbox.files.iter().chain(files.into_iter().flatten());
        if files.any(|(place, source)| place.ends_with(name) || matches!(source, FileSource::Path { .. })) {
            continue;
        }
        let message = format!(
            "`{}` is beside the eval, and is not sent to the sandbox; name it in `script` or `files`, or give the whole \
             path of the sandbox's own",
            excerpt(program)
        );
        let is_scorer = key.first() == Some(&"scorers");
        let agent_acts = eval.agent.is_some() || !eval.tools.is_empty();
        let installs = sandbox.setup.is_some() || eval.agent.as_ref().is_some_and(|agent| agent.install.is_some());
        let may_be_there = sandbox.needs_docker() || installs || (is_scorer && agent_acts);
        if !may_be_there && eval.overrides.is_empty() {
            return Err(Problem::at(&key, message));
        }
        notes.push(message);
    }
    Ok(notes)
}

/// The relative path in `./check.sh` or `python3 check.py`.
fn program_of(command: &str) -> Option<&str> {
    const INTERPRETERS: [&str; 7] = ["python", "python3", "pytest", "sh", "bash", "node", "ruby"];
    let mut words = command.split_whitespace();
    let first = words.next()?;
    let program = if INTERPRETERS.contains(&first) { words.next() } else { first.strip_prefix("./") };
    program.filter(|program| !program.starts_with('/'))
}

struct Command<'a> {
    key: Vec<&'a str>,
    text: &'a str,
    sandbox: &'a SandboxSpec,
    /// A scorer's own.
    files: Option<&'a Files>,
}

fn commands(eval: &Eval) -> Vec<Command<'_>> {
    let agent = eval.agent.as_ref();
    let mut texts = vec![
        (vec!["sandbox", "setup"], eval.sandbox.setup.as_ref(), None),
        (vec!["agent", "install"], agent.and_then(|agent| agent.install.as_ref()), None),
        (vec!["agent", "run"], agent.map(|agent| &agent.run), None),
    ];
    texts.extend(eval.tools.iter().map(|(name, tool)| (vec!["tools", name, "run"], tool.run.as_ref(), None)));
    for (name, scorer) in &eval.scorers {
        if let ScorerSpec::Command(scorer) = scorer {
            texts.push((vec!["scorers", name, "run"], scorer.run.as_ref(), Some(scorer)));
        }
    }
    let commands = texts.into_iter().filter_map(|(key, text, scorer)| {
        let sandbox = scorer.and_then(|scorer| scorer.sandbox.as_ref()).unwrap_or(&eval.sandbox);
        Some(Command { key, text: text?, sandbox, files: scorer.map(|scorer| &scorer.files) })
    });
    commands.collect()
}

/// An `input` that was meant to read the row, in a syntax that is not Jinja's.
pub(super) fn same_input(Submission { eval, sample_count, .. }: &Submission) -> Option<String> {
    let is_fixed = eval.input.as_ref().is_some_and(|input| !has_templates(input)) && eval.overrides.is_empty();
    let may_differ_elsewhere = || eval.choices.is_some() || eval.uses("").templates.iter().any(|used| !used.late);
    (*sample_count > 1 && is_fixed && !may_differ_elsewhere())
        .then(|| "`input` is the same for every sample; to read a column, write `{{ row.NAME }}`".into())
}
