//! Lints: what is valid but probably a mistake. It is an error where it would change scores, and else gets a note.

use std::path::Path;
use std::rc::Rc;

use evalq_core::diagnostics::excerpt;
use evalq_core::plan::{FileSource, Files, SandboxSpec, ScorerSpec};
use evalq_core::sample::STATE_NAMES;

use super::Submission;
use crate::dataset::Problem;
use crate::spec::Eval;
use crate::template::has_templates;
use crate::text::is_in_word;

/// Commands that were written as if they were templates. Braces around a name that evalq does not have get a note,
/// since other programs have templates too.
pub(super) fn templates_in_commands(eval: &Eval) -> Result<Vec<String>, Problem> {
    let mut notes = Vec::new();
    for Command { key, text, .. } in commands(eval) {
        let tool = eval.tools.get(key[1]).filter(|_| key[0] == "tools");
        let arguments = tool.and_then(|tool| tool.schema.as_ref()?.get("properties"));
        for tag in text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)) {
            let name = tag.trim().split(|letter| !is_in_word(letter)).next().unwrap_or_default();
            let message = format!(
                "is never a template, so the shell gets `{{{{{}}}}}` as it stands; pass data in `env`, `stdin` or \
                 `files`, and read a tool's argument from `$EVALQ_ARG_name`",
                excerpt(tag)
            );
            if STATE_NAMES.contains(&name) || arguments.is_some_and(|arguments| arguments.get(name).is_some()) {
                return Err(Problem::at(
                    &key,
                    format!("a command {message}. If the braces are meant, move it to a file"),
                ));
            } else if name.starts_with(char::is_alphabetic) && !tag.trim().contains(' ') {
                notes.push(format!("`{}` {message}", excerpt(&key.join("."))));
            }
        }
    }
    notes.dedup();
    Ok(notes)
}

/// Commands that run a file beside the eval, which no sandbox sees. They would fail in every trial, or run a file of
/// that name that the model wrote.
pub(super) fn unsent_programs(eval: &Eval, folder: &Path) -> Result<(), Problem> {
    for Command { key, text, sandboxes, files } in commands(eval) {
        let Some(program) = program_of(text).filter(|program| folder.join(program).is_file()) else { continue };
        let name = program.rsplit('/').next().unwrap_or(program);
        let brings_it = |sandbox: &&SandboxSpec| {
            let mut files = sandbox.files.iter().chain(files.into_iter().flatten());
            files.any(|(place, source)| place.ends_with(name) || matches!(source, FileSource::Path { .. }))
                || sandbox.build.is_some()
                || sandbox.setup.as_ref().is_some_and(|setup| setup != text && setup.contains(name))
        };
        if !sandboxes.iter().any(brings_it) {
            let message = format!(
                "`{}` is beside the eval, and is not sent to the sandbox; name it in `script` or `files`, or give the \
                 whole path of the sandbox's own",
                excerpt(program)
            );
            return Err(Problem::at(&key, message));
        }
    }
    Ok(())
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
    /// Those in which it may run.
    sandboxes: Rc<[&'a SandboxSpec]>,
    /// A scorer's own.
    files: Option<&'a Files>,
}

fn commands(eval: &Eval) -> Vec<Command<'_>> {
    let all: Rc<[_]> = eval.parts().filter_map(|parts| parts.sandbox).collect();
    let mut commands = Vec::new();
    for parts in eval.parts() {
        let is_top = parts.key.is_empty();
        let usual = if is_top { Rc::clone(&all) } else { Rc::from([parts.sandbox.unwrap_or(&eval.sandbox)]) };
        let mut texts = vec![
            (vec!["sandbox", "setup"], parts.sandbox.and_then(|sandbox| sandbox.setup.as_ref()), None),
            (vec!["agent", "install"], parts.agent.and_then(|agent| agent.install.as_ref()), None),
            (vec!["agent", "run"], parts.agent.map(|agent| &agent.run), None),
        ];
        let tools = eval.tools.iter().filter(|_| is_top);
        texts.extend(tools.map(|(name, tool)| (vec!["tools", name, "run"], tool.run.as_ref(), None)));
        for (name, scorer) in parts.scorers.into_iter().flatten() {
            if let ScorerSpec::Command(scorer) = scorer {
                let setup = scorer.sandbox.as_ref().and_then(|sandbox| sandbox.setup.as_ref());
                texts.push((vec!["scorers", name, "sandbox", "setup"], setup, Some(scorer)));
                texts.push((vec!["scorers", name, "run"], scorer.run.as_ref(), Some(scorer)));
            }
        }
        commands.extend(texts.into_iter().filter_map(|(key, text, scorer)| {
            let own = scorer.and_then(|scorer| scorer.sandbox.as_ref());
            let sandboxes = own.map_or_else(|| Rc::clone(&usual), |own| Rc::from([own]));
            Some(Command { key: parts.key_of(&key), text: text?, sandboxes, files: scorer.map(|scorer| &scorer.files) })
        }));
    }
    commands
}

/// An `input` that was meant to read the row, in a syntax that is not Jinja's.
pub(super) fn same_input(Submission { eval, sample_count, .. }: &Submission) -> Option<String> {
    let is_fixed = eval.input.as_ref().is_some_and(|input| !has_templates(input)) && eval.overrides.is_empty();
    let may_differ_elsewhere = || eval.choices.is_some() || eval.uses("").templates.iter().any(|used| !used.late);
    (*sample_count > 1 && is_fixed && !may_differ_elsewhere())
        .then(|| "`input` is the same for every sample; to read a column, write `{{ row.NAME }}`".into())
}

/// For an eval as its file has it. These keys exist only so that Harbor tasks can be sent to a cluster.
pub(super) fn harbor_only_keys(eval: &Eval) -> Result<(), Problem> {
    if let Some((id, _)) = eval.overrides.iter().find(|(_, own)| !own.steps.is_empty()) {
        return Err(Problem::at(&["overrides", id, "steps"], "only Harbor tasks have this; name them with `harbor`"));
    }
    for parts in eval.parts() {
        let of_scorers = parts.scorers.into_iter().flatten().filter_map(|(name, scorer)| match scorer {
            ScorerSpec::Command(command) => Some((vec!["scorers", name], command.sandbox.as_ref()?)),
            _ => None,
        });
        let mut sandboxes = parts.sandbox.map(|sandbox| (Vec::new(), sandbox)).into_iter().chain(of_scorers);
        if let Some((holder, _)) = sandboxes.find(|(_, sandbox)| sandbox.docker_defaults) {
            let key = [&parts.key[..], &holder, &["sandbox", "docker_defaults"]].concat();
            return Err(Problem::at(&key, "only Harbor tasks have this; an eval file cannot let setuid programs work"));
        }
    }
    Ok(())
}
