//! The rules for `scorers` and `require`.

use evalq_core::diagnostics::suggest;
use evalq_core::plan::{CommandScorer, JudgeScorer, Place, SandboxSpec, Scale, ScorerSpec, Sees, Step, ValueFrom};
use indexmap::IndexMap;

use super::{Checks, Part};
use crate::json_schema::Schema;
use crate::spec::Eval;
use crate::spec::collector::Key;
use crate::template::is_template;

const MAX_SCORERS: usize = 1000;

impl Checks<'_> {
    pub(super) fn scorers(&mut self, holder: &Key, scorers: &IndexMap<String, ScorerSpec>) {
        if scorers.is_empty() && !self.collector.has_dropped_keys(&holder.0) {
            self.collector.refuse(holder, "add at least one scorer, such as `scorers: {correct: {type: exact}}`");
        } else if scorers.len() > MAX_SCORERS {
            return self.collector.refuse(holder, format!("at most {MAX_SCORERS} scorers are allowed"));
        }
        for (name, scorer) in scorers {
            let key = holder.join(name);
            if name.trim().is_empty() {
                self.collector.refuse(&key, "a scorer's name cannot be blank");
            } else if name.contains('.') {
                self.collector.refuse(&key, "a scorer's name cannot hold `.`, which sets off its named values");
            }
            self.scorer(&key, scorer);
        }
    }

    fn scorer(&mut self, key: &Key, scorer: &ScorerSpec) {
        match scorer {
            ScorerSpec::Regex(regex) => self.regex(&key.join("pattern"), &regex.pattern),
            ScorerSpec::Json(json) => {
                if let Some(Err(message)) = json.schema.as_ref().map(Schema::compile) {
                    self.collector.refuse(&key.join("schema"), message);
                }
            }
            ScorerSpec::Judge(judge) => self.judge(key, judge),
            ScorerSpec::Command(command) => self.command_scorer(key, command),
            ScorerSpec::Python(python) => self.function(key, &python.function),
            ScorerSpec::Custom(custom) => {
                self.custom(key, "scorer", custom, &self.extensions.scorers);
            }
            _ => {}
        }
    }

    fn judge(&mut self, key: &Key, judge: &JudgeScorer) {
        self.model(&key.join("model"), &judge.model);
        self.generate(key, &judge.generate);
        match (&judge.rubric, &judge.prompt) {
            (Some(_), Some(_)) => self.collector.refuse(&key.join("prompt"), "give `rubric` or `prompt`, not both"),
            (None, Some(prompt)) => self.judge_with_prompt(key, judge, prompt),
            (None, None) => {
                let message = "a judge needs a `rubric`, or a `prompt` of its own";
                self.collector.refuse_missing(key, &["rubric", "prompt"], message);
            }
            (Some(rubric), None) => {
                self.filled(&key.join("rubric"), rubric);
                let set = [
                    ("system", judge.system.is_some()),
                    ("grades", !judge.grades.is_empty()),
                    ("pattern", judge.pattern.is_some()),
                    ("field", judge.field.is_some()),
                ];
                self.misplaced(key, &set, "this key goes only with `prompt`, since evalq words a `rubric`'s verdict");
            }
        }
        if judge.scale.map(Scale::ends).is_some_and(|[low, high]| low >= high) {
            let message = "a scale runs from low to high, such as `[1, 5]`";
            self.collector.refuse_missing(&key.join("scale"), &["0", "1"], message);
        }
    }

    fn judge_with_prompt(&mut self, key: &Key, judge: &JudgeScorer, prompt: &str) {
        self.filled(&key.join("prompt"), prompt);
        let mut texts = judge.system.as_deref().into_iter().chain([prompt]);
        if !texts.any(|text| is_template(text) && ["output", "messages"].iter().any(|name| text.contains(name))) {
            let message = "the judge would never see the answer; put `{{ output }}` where it belongs";
            self.collector.refuse(&key.join("prompt"), message);
        }
        self.misplaced(key, &[("sees", judge.sees != Sees::Output)], "a `prompt` shows the judge only what it names");
        match (judge.grades.is_empty(), judge.scale) {
            (true, None) => {
                let message = "a `prompt` needs `grades`, such as `{A: 1, B: 0}`, or a `scale`";
                self.collector.refuse_missing(key, &["grades", "scale"], message);
            }
            (false, Some(_)) => self.collector.refuse(&key.join("scale"), "give `grades` or `scale`, not both"),
            _ => judge.grades.keys().for_each(|label| self.filled(&key.join("grades").join(label), label)),
        }
        judge.pattern.iter().for_each(|pattern| self.regex(&key.join("pattern"), pattern));
        judge.field.iter().for_each(|field| self.filled(&key.join("field"), field));
        let has_both = judge.pattern.is_some() && judge.field.is_some();
        self.misplaced(key, &[("field", has_both)], "give `pattern` or `field`, not both");
    }

    fn command_scorer(&mut self, key: &Key, command: &CommandScorer) {
        self.program(key, command.run.as_ref(), command.script.as_ref());
        self.env(key, &command.env);
        self.files(key, &command.files);
        self.literal(&key.join("user"), command.user.as_ref());
        for (n, path) in command.carry.iter().enumerate() {
            self.sandbox_path(&key.join("carry").join(n), path);
            if path.contains('*') {
                self.collector
                    .refuse(&key.join("carry").join(n), "patterns are not expanded here; name a file or a folder");
            }
        }
        command.sandbox.iter().for_each(|sandbox| self.sandbox(&key.join("sandbox"), sandbox));
        let passes_env = command.sandbox.as_ref().is_some_and(|sandbox| !sandbox.pass_env.is_empty());
        self.misplaced(&key.join("sandbox"), &[("pass_env", passes_env)], "list these in the eval's own `sandbox`");
        if self.collector.is_suppressed(&key.join("where").0) {
            return;
        }
        if command.place != Place::Clean {
            let set = [("carry", !command.carry.is_empty()), ("sandbox", command.sandbox.is_some())];
            self.misplaced(key, &set, "this key goes only with `where: clean`");
        }
        if command.place != Place::Live {
            self.misplaced(key, &[("in", command.service.is_some())], "this key goes only with `where: live`");
        }
    }

    pub(super) fn steps(&mut self, holder: &Key, steps: &[Step], sandbox: &Part<'_, SandboxSpec>) {
        for (index, step) in steps.iter().enumerate() {
            let key = holder.join("steps").join(index);
            self.files(&key, &step.files);
            self.literal(&key.join("user"), step.user.as_ref());
            for hook in step.setup.iter().chain(&step.collect) {
                self.no_nul(&key, &hook.run);
                self.service_name(&key, hook.service.as_ref(), sandbox);
            }
            if let Some(solution) = &step.solution {
                self.files(&key.join("solution"), &solution.files);
                self.env(&key.join("solution"), &solution.env);
            }
            step.verifier.iter().for_each(|verifier| self.command_scorer(&key.join("verifier"), verifier));
        }
    }

    pub(super) fn scorer_user(&mut self, key: &Key, command: &CommandScorer, agents: &Part<'_, SandboxSpec>) {
        let own = command.sandbox.as_ref().map(|value| Part { key: key.join("sandbox"), value });
        self.user(key, command.user.as_ref(), own.as_ref().unwrap_or(agents));
    }

    pub(super) fn require(&mut self, eval: &Eval) {
        let own = eval.overrides.values().filter_map(|own| own.scorers.as_ref());
        // Each scorer's name, and whether it gives named values.
        let mut scorers = IndexMap::<&str, bool>::new();
        let mut any_name = false;
        for (name, scorer) in [&eval.scorers].into_iter().chain(own).flatten() {
            let value = if let ScorerSpec::Command(command) = scorer { Some(command.value) } else { None };
            *scorers.entry(name).or_default() |= scorer.is_code() || value == Some(ValueFrom::Json);
            any_name |= value == Some(ValueFrom::Reward) || matches!(scorer, ScorerSpec::Steps { .. });
        }
        for (name, requirement) in &eval.require.scores {
            let key = Key::top("require").join(name);
            let scorer = name.split('.').next().unwrap_or(name);
            let is_known = any_name || scorers.get(scorer).is_some_and(|is_named| *is_named || scorer == name);
            let may_be_known = self.collector.is_suppressed(&Key::top("scorers").join(scorer).join("value").0);
            if !is_known && !may_be_known && !self.collector.is_full() {
                let hint = suggest(name, scorers.keys().copied());
                self.collector.refuse(&key, format!("no scorer gives a score of this name{hint}"));
            }
            match &requirement.no_worse_than {
                Some(run) => self.filled(&key.join("no_worse_than"), run),
                None if requirement.min.is_some() => {}
                None => self.collector.refuse_missing(&key, &["min", "no_worse_than"], "add `min` or `no_worse_than`"),
            }
        }
    }
}
