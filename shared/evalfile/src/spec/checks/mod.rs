//! The semantic checks of an eval that has the right shape. This file has the top-level keys, and the rules that
//! several parts share.

mod agent;
mod python;
mod sandbox;
mod scorers;
mod templates;
mod tools;
mod variables;

use evalq_core::diagnostics::{Diagnostic, excerpt, suggest};
use evalq_core::plan::{Custom, Recipe, SolverEntry, SolverSpec, Template, ToolEntry, User};
use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::collector::{Collector, Key};
use super::{Eval, Extensions, Flags, MAX_EPOCHS};
use crate::template::is_template;

const MAX_NAME_CHARS: usize = 200;
const MAX_REDUCTIONS: usize = 32;

pub(super) fn eval(eval: &Eval, flags: &Flags, extensions: &Extensions, collector: &mut Collector) {
    let mut checks = Checks { extensions, collector };
    if let Some(why) = flags.agent.as_deref().and_then(agent::name_problem) {
        return checks.flag("--agent", why);
    }
    checks.run(eval, flags);
    checks.conversation(eval);
    checks.tools(&Key::top("tools"), &eval.tools);
    checks.tasks(eval);
    eval.recipes.iter().for_each(|(name, recipe)| checks.recipe(&Key::top("recipes").join(name), recipe));
    checks.variables(eval);
    eval.python.iter().for_each(|python| checks.python(python));
    checks.metrics(&eval.metrics);
    checks.require(eval);
    checks.templates(eval);
}

pub(super) fn library(tools: &IndexMap<String, ToolEntry>, collector: &mut Collector) {
    Checks { extensions: &Extensions::default(), collector }.library(tools);
}

pub(super) fn recipe(recipe: &Recipe, collector: &mut Collector) {
    Checks { extensions: &Extensions::default(), collector }.recipe(&Key::default(), recipe);
}

struct Checks<'a> {
    extensions: &'a Extensions,
    collector: &'a mut Collector,
}

/// A part of a task, and its key: an override's or the eval's.
struct Part<'a, T> {
    key: Key,
    value: &'a T,
}

impl Checks<'_> {
    fn run(&mut self, eval: &Eval, flags: &Flags) {
        if eval.name.chars().count() > MAX_NAME_CHARS || eval.name.contains(char::is_control) {
            self.collector
                .refuse(&Key::top("name"), format!("a name is one line of at most {MAX_NAME_CHARS} characters"));
        }
        match (&eval.model, &flags.model) {
            (_, Some(model)) => model_problem(model).into_iter().for_each(|message| self.flag("--model", message)),
            (Some(model), None) => self.model(&Key::top("model"), model),
            (None, None) if eval.is_oracle() || eval.tasks().all(|task| task.agent.is_some()) => {}
            (None, None) if self.collector.is_suppressed(&Key::top("model").0) => {}
            (None, None) => {
                let message = "name the model to evaluate, such as `model: openai/gpt-6-luna`, or pass --model";
                self.collector.refuse(&Key::top("model"), message);
            }
        }
        let message = "only the command line reads Harbor tasks; use `evalq run` or `evalq submit`";
        self.misplaced(&Key::default(), &[("harbor", eval.harbor.is_some())], message);
        self.generate(&Key::default(), &eval.generate);
        let epochs = eval.epochs;
        let are_epochs_known = flags.epochs.is_some() || !self.collector.is_suppressed(&Key::top("epochs").0);
        match eval.reduce.least_epochs() {
            _ if !(1..=MAX_EPOCHS).contains(&epochs) => self.flag("--epochs", format!("expected 1 to {MAX_EPOCHS}")),
            _ if !(1..=MAX_REDUCTIONS).contains(&eval.reduce.all().len()) => {
                self.collector.refuse(&Key::top("reduce"), format!("list at least one, and at most {MAX_REDUCTIONS}"));
            }
            k if k > epochs && are_epochs_known => {
                let message = format!("`pass_at_{k}` needs at least {k} `epochs`, and there are {epochs}");
                self.collector.refuse(&Key::top("reduce"), message);
            }
            _ => {}
        }
        for (name, _) in eval.params.iter().filter(|(_, values)| values.as_array().is_some_and(Vec::is_empty)) {
            self.collector
                .refuse(&Key::top("params").join(name), "a list makes one run for each item, so it needs one");
        }
    }

    /// Who takes part in a trial, beside the model.
    fn conversation(&mut self, eval: &Eval) {
        if eval.agent.is_some() {
            let set =
                [("tools", !eval.tools.is_empty()), ("user", eval.user.is_some()), ("monitor", eval.monitor.is_some())];
            self.misplaced(
                &Key::default(),
                &set,
                "`agent` replaces the loop that this key belongs to; remove one of them",
            );
        }
        if let Some(solver) = &eval.solver {
            self.solver(&Key::top("solver"), solver);
            let set = [("agent", eval.agent.is_some()), ("user", eval.user.is_some())];
            self.misplaced(&Key::default(), &set, "`solver` takes the place of this key; remove one of them");
        }
        if let Some(User::Model { model, generate, .. }) = &eval.user {
            self.model(&Key::top("user").join("model"), model);
            self.generate(&Key::top("user"), generate);
        }
        if let Some(monitor) = &eval.monitor {
            let key = Key::top("monitor");
            self.model(&key.join("model"), &monitor.model);
            self.filled(&key.join("rubric"), &monitor.rubric);
            self.generate(&key, &monitor.generate);
            if eval.tools.is_empty() && eval.agent.is_none() && !self.collector.has_dropped_keys(&Key::top("tools").0) {
                self.collector.refuse(&key, "a monitor rates tool calls, and this eval has no `tools`");
            }
        }
    }

    /// Each part once, and then how the parts fit together in each task.
    fn tasks(&mut self, eval: &Eval) {
        let sandbox = Part { key: Key::top("sandbox"), value: &eval.sandbox };
        let scorers = Part { key: Key::top("scorers"), value: &eval.scorers };
        self.sandbox(&sandbox.key, sandbox.value);
        if eval.inspect.is_none() {
            self.scorers(&scorers.key, scorers.value);
        }
        eval.agent.iter().for_each(|agent| self.agent(&Key::top("agent"), agent));
        eval.agent.iter().for_each(|agent| self.user(&Key::top("agent"), agent.user.as_ref(), &sandbox));
        self.task(&eval.tools, &sandbox, &scorers);
        for (id, own) in &eval.overrides {
            let key = Key::top("overrides").join(id);
            let own_sandbox = own.sandbox.as_ref().map(|value| Part { key: key.join("sandbox"), value });
            let own_scorers = own.scorers.as_ref().map(|value| Part { key: key.join("scorers"), value });
            own_sandbox.iter().for_each(|own| self.sandbox(&own.key, own.value));
            own_scorers.iter().for_each(|own| self.scorers(&own.key, own.value));
            self.steps(&key, &own.steps, own_sandbox.as_ref().unwrap_or(&sandbox));
            own.agent.iter().for_each(|agent| self.agent(&key.join("agent"), agent));
            if let Some(agent) = eval.task(id).agent.filter(|_| own.agent.is_some() || own.sandbox.is_some()) {
                let holder = if own.agent.is_some() { key.join("agent") } else { Key::top("agent") };
                self.user(&holder, agent.user.as_ref(), own_sandbox.as_ref().unwrap_or(&sandbox));
            }
            if own.agent.is_some() && eval.agent.is_none() && (eval.user.is_some() || eval.monitor.is_some()) {
                let message = "`agent` replaces the loop that `user` and `monitor` belong to; remove it, or them";
                self.collector.refuse(&key.join("agent"), message);
            }
            if own_sandbox.is_some() || own_scorers.is_some() {
                self.task(
                    &eval.tools,
                    own_sandbox.as_ref().unwrap_or(&sandbox),
                    own_scorers.as_ref().unwrap_or(&scorers),
                );
            }
        }
    }

    fn solver(&mut self, key: &Key, solver: &SolverEntry) {
        match SolverSpec::from(solver.clone()) {
            SolverSpec::Function(python) => {
                self.function(key, &python.function);
                let set = [("name", solver.name.is_some()), ("options", !solver.options.is_empty())];
                self.misplaced(key, &set, "this key is for a solver in Rust; a function reads `trial.params`");
            }
            SolverSpec::Custom(custom) if solver.name.is_some() => {
                self.custom(key, "solver", &custom, &self.extensions.solvers);
                self.misplaced(key, &[("timeout", solver.timeout.is_some())], "this key goes only with `function`");
            }
            _ => {
                let message = "a solver needs a `function`, or the `name` of one in Rust";
                self.collector.refuse_missing(key, &["function", "name"], message);
            }
        }
    }

    fn custom(&mut self, key: &Key, kind: &str, custom: &Custom, known: &[String]) {
        if !known.contains(&custom.name) {
            let (name, hint) = (excerpt(&custom.name), suggest(&custom.name, known.iter().map(String::as_str)));
            self.collector.refuse(&key.join("name"), format!("this evalq has no {kind} `{name}`{hint}"));
        }
        custom.model().into_iter().for_each(|model| self.model(&key.join("options").join("model"), model));
    }

    fn flag(&mut self, flag: &str, message: String) {
        self.collector.add(|| Diagnostic { key: Some(flag.to_owned()), ..Diagnostic::new(message) });
    }

    fn model(&mut self, key: &Key, model: &str) {
        model_problem(model).into_iter().for_each(|message| self.collector.refuse(key, message));
    }

    fn generate(&mut self, holder: &Key, generate: &Map<String, Value>) {
        for name in generate.keys() {
            if let Some(message) = evalq_core::providers::reserved_key(name) {
                self.collector.refuse(&holder.join("generate").join(name), message);
            }
        }
    }

    fn env(&mut self, holder: &Key, env: &IndexMap<String, Template>) {
        for (name, value) in env {
            let key = holder.join("env").join(name);
            let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_word || !name.starts_with(|c: char| !c.is_ascii_digit()) {
                self.collector.refuse(&key, "a variable's name has letters, digits and `_`, and starts with no digit");
            } else if name.starts_with("EVALQ_ARG_") || name == "EVALQ_STATE" || name == "EVALQ_INTERIM" {
                self.collector.refuse(&key, "evalq sets this variable itself");
            }
            self.no_nul(&key, value);
        }
    }

    /// A tool or a scorer runs exactly one of the two.
    fn program(&mut self, holder: &Key, run: Option<&String>, script: Option<&String>) {
        match (run, script) {
            (None, None) => {
                let message = "nothing to run: add `run` (a command) or `script` (a file)";
                self.collector.refuse_missing(holder, &["run", "script"], message);
            }
            (Some(_), Some(_)) => self.collector.refuse(&holder.join("script"), "give `run` or `script`, not both"),
            _ => {}
        }
        self.command(&holder.join("run"), run);
        self.literal(&holder.join("script"), script);
    }

    /// Braces in a command are the shell's or its program's, so they pass.
    fn command(&mut self, key: &Key, command: Option<&String>) {
        if let Some(command) = command {
            self.filled(key, command);
            self.no_nul(key, command);
        }
    }

    /// A path or a name that is used as it stands.
    fn literal(&mut self, key: &Key, text: Option<&String>) {
        self.command(key, text);
        if text.is_some_and(|text| is_template(text)) {
            self.collector.refuse(key, "this is used as it is written, so it cannot be a template");
        }
    }

    fn filled(&mut self, key: &Key, text: &str) {
        if text.trim().is_empty() {
            self.collector.refuse(key, "this cannot be blank");
        }
    }

    fn no_nul(&mut self, key: &Key, text: &str) {
        if text.contains('\0') {
            self.collector.refuse(key, "this cannot hold a NUL character");
        }
    }

    fn regex(&mut self, key: &Key, pattern: &str) {
        if pattern.is_empty() {
            self.collector.refuse(key, "an empty pattern would match everything");
        } else if let Err(error) = regex::Regex::new(pattern) {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            self.collector.refuse(key, format!("`{}` is not a valid regular expression: {cause}", excerpt(pattern)));
        }
    }

    /// Refuses those of `keys` that are set.
    fn misplaced(&mut self, holder: &Key, keys: &[(&str, bool)], message: &str) {
        for (name, _) in keys.iter().filter(|(_, is_set)| *is_set) {
            self.collector.refuse(&holder.join(name), message);
        }
    }
}

fn model_problem(model: &str) -> Option<String> {
    let is_split = evalq_core::providers::split_model(model).is_some();
    let is_plain = model.trim() == model && !model.contains(char::is_control) && !is_template(model);
    let hint = if is_template(model) { "; to sweep over models, repeat --model" } else { "" };
    (!is_split || !is_plain)
        .then(|| format!("`{}` is not `provider/model`, such as `openai/gpt-6-luna`{hint}", excerpt(model)))
}
