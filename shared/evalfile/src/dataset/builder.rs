//! Makes a sample of a row.

use evalq_core::diagnostics::{Diagnostics, excerpt};
use evalq_core::plan::{SandboxKind, ScorerSpec};
use evalq_core::sample::{Input, Sample, Target};
use indexmap::IndexSet;
use serde_json::Value;

use super::choices::{FormsSeen, MultipleChoice};
use super::fewshot::{Examples, Question};
use super::field::{Field, SampleContext};
use super::options::Options;
use super::{Finder, Problem, Problems, ReadFile, Renderer, Row, Rows, columns, messages, text_of};
use crate::limits::MAX_SAMPLE_BYTES;
use crate::literal;
use crate::spec::{Eval, FewshotSettings, Places};

/// Columns that Inspect acts on if a task opts in, and how an eval does the same.
const UNUSED_COLUMNS: [(&str, &str); 4] = [
    ("files", "to put a row's files in the sandbox, name them in `sandbox.files`"),
    ("setup", "to run it, put it in `sandbox.files` and call it from `sandbox.setup`"),
    ("sandbox", "for an image for each row, make `sandbox.image` a template"),
    ("choices", "to show them as lettered options, set `choices: true`"),
];

pub(crate) struct SampleBuilder<'a> {
    renderer: &'a Renderer,
    id: Field,
    input: Field,
    /// The eval's `epochs` if its `input` may read `epoch`, and else 1.
    inputs_per_sample: u32,
    target: Field,
    multiple_choice: Option<MultipleChoice>,
    examples: Option<Examples>,
    /// Those of `UNUSED_COLUMNS` that the eval does not use and no row has had yet.
    unused_columns: Vec<(&'static str, &'static str)>,
    /// Whether the model works in a sandbox to which the eval adds nothing.
    has_bare_sandbox: bool,
    /// Whether a scorer compares the output with the target as text.
    compares_text: bool,
    /// Whether the eval says nothing of a row's `choices`.
    ignores_choices: bool,
    forms_seen: FormsSeen,
    pub notes: IndexSet<String>,
}

/// A sample for one epoch, before any examples are put first.
struct SampleParts {
    id: String,
    input: Input,
    target: Target,
    choices: Vec<String>,
    /// Worked out only where there are examples.
    question: Option<Question>,
}

impl<'a> SampleBuilder<'a> {
    pub fn new(eval: &Eval, renderer: &'a Renderer) -> Result<Self, Problem> {
        let input = Field::new("input", eval.input.clone());
        let multiple_choice = MultipleChoice::of(eval, &input)?;
        let is_used = |name| {
            renderer.columns.includes(name)
                || (name == "choices" && (multiple_choice.is_some() || eval.choices.is_some()))
        };
        let reads_epoch = eval.input.as_ref().is_some_and(|input| input.to_string().contains("epoch"));
        Ok(Self {
            renderer,
            inputs_per_sample: if reads_epoch { eval.epochs } else { 1 },
            id: Field::new("id", eval.id.clone().map(Value::String)),
            target: Field::new("target", eval.target.clone()),
            ignores_choices: !is_used("choices"),
            unused_columns: UNUSED_COLUMNS.into_iter().filter(|(name, _)| !is_used(name)).collect(),
            input,
            multiple_choice,
            examples: None,
            has_bare_sandbox: has_bare_sandbox(eval),
            compares_text: eval.tasks().flat_map(|task| task.scorers.values()).any(ScorerSpec::needs_target),
            forms_seen: FormsSeen::default(),
            notes: IndexSet::new(),
        })
    }

    /// Reads the examples, which are made in the same way as samples. `own` is the eval's dataset.
    pub fn read_examples(
        &mut self,
        fewshot: (FewshotSettings, &[&'static str]),
        own: Option<&Rows>,
        finder: Option<&mut Finder>,
        read_file: ReadFile,
        places: &Places,
    ) -> Result<(), Diagnostics> {
        let (FewshotSettings { dataset, count, answer }, key) = fewshot;
        let refuse = |message: &str| Diagnostics::from(places.diagnostic(&["fewshot"], message));
        if count == Some(0) {
            return Ok(());
        }
        let opened = dataset.map(|dataset| Rows::open(dataset, key, self.renderer, finder)).transpose();
        let opened = opened.map_err(|problem| problem.diagnostic(places))?;
        let rows = opened.as_ref().or(own.filter(|_| count.is_some()));
        let rows = rows.ok_or_else(|| refuse("give a `dataset` of examples, or a `count` of the eval's own rows"))?;
        let answer = answer.map(|answer| Field::new("fewshot", Some(answer.into())));
        self.examples = Some(Examples::default());
        let (mut examples, mut problems) = (Examples::new(count), Problems::new(places));
        for (origin, row) in rows.selected(self.renderer) {
            let added = row.and_then(|(position, row)| {
                let parts = self.parts(position, &row, read_file, None)?;
                let shown = match &answer {
                    Some(answer) => {
                        let context = self.renderer.context(&row).with(&parts.id, &parts.target);
                        text_of(answer.value(&context)?.unwrap_or_default())
                    }
                    None => parts.usual_answer(),
                };
                Ok(parts.question.map_or(Ok(()), |question| examples.add(question, &parts.input, shown))?)
            });
            added.unwrap_or_else(|problem| problems.add(&origin, problem));
            if !examples.wants_more() || !problems.is_empty() {
                break;
            }
        }
        problems.finish()?;
        examples.check_count().map_err(|message| refuse(&message))?;
        self.examples = Some(examples);
        Ok(())
    }

    pub fn make(&mut self, position: u64, row: Row, read_file: ReadFile) -> Result<Sample, Problem> {
        self.note_unused_columns(&row)?;
        let (inputs, mut first_question) = (self.inputs_per_sample, None);
        let mut in_epoch = |epoch| {
            let mut parts = self.parts(position, &row, read_file, Some(epoch))?;
            if let Some((examples, question)) = self.examples.as_ref().zip(parts.question) {
                // Examples are rendered for the first epoch.
                parts.input = examples.put_before(*first_question.get_or_insert(question), parts.input);
            }
            Ok::<_, Problem>(parts)
        };
        let SampleParts { id, input, target, choices, .. } = in_epoch(1)?;
        let (mut later_inputs, mut bytes) = (Vec::new(), 0);
        for epoch in 2..=inputs {
            let later = in_epoch(epoch)?.input;
            bytes += serde_json::to_vec(&later).map_or(0, |json| json.len());
            if bytes > MAX_SAMPLE_BYTES {
                let limit = MAX_SAMPLE_BYTES >> 20;
                return Err(Problem::at(&["input"], format!("over all epochs, this is over the limit of {limit} MiB")));
            }
            later_inputs.push(later);
        }
        if later_inputs.iter().all(|later| *later == input) {
            later_inputs.clear();
        }
        let row = Value::Object(row.fields);
        Ok(Sample { id, input, later_inputs, target, row, choices, group: None, cluster: None })
    }

    /// What can be judged only once every row is made. Rows that were left out may show how the targets count.
    pub fn finish(&mut self, rows: Option<&Rows>) -> Result<(), Problem> {
        let mut others = rows.into_iter().flat_map(|rows| rows.readable(self.renderer));
        while let Some(why_not_from_zero) = self.forms_seen.why_not_from_zero() {
            let row = others.next().ok_or_else(|| Problem::at(&["choices"], why_not_from_zero))?;
            let context = self.renderer.context(&row);
            let letter = |multiple_choice: &MultipleChoice| {
                multiple_choice.letter(&context, "", &self.target(&context).ok()?).ok()?
            };
            let forms_seen = self.multiple_choice.as_ref().and_then(letter).map(|lettered| lettered.forms_seen);
            self.forms_seen.add(forms_seen.unwrap_or_default());
        }
        Ok(())
    }

    pub fn id(&self, position: u64, row: &Row) -> Result<String, Problem> {
        match self.id.value(&self.renderer.context(row))? {
            None | Some(Value::Null) => Ok(position.to_string()),
            Some(Value::Array(_) | Value::Object(_)) => Err("the id must be text or a number".into()),
            Some(id) => Ok(text_of(id).trim().to_owned()),
        }
    }

    fn target(&self, context: &SampleContext) -> Result<Target, Problem> {
        Ok(target_of(self.target.value(context)?.unwrap_or_default()))
    }

    /// `['a', 'b']` may be two right answers, or the one text that the model is to write.
    fn check_target(&self, target: &Value, row: &Row) -> Result<(), Problem> {
        let is_nested = |value: &Value| value.is_array() || value.is_object();
        let is_list = |text: &str| {
            // Where a file can hold a list, the text `[0, 1]` is an interval.
            (literal::opens_with_text(text) && !text.starts_with("{\"") && text.trim_end().ends_with([']', ')', '}']))
                || (row.is_from_table && text.trim_start().starts_with('[') && literal::parse(text).is_ok())
        };
        let is_bare_list = |text: &str| {
            let items = text.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or_default();
            let is_word = |item: &str| item.trim().chars().take_while(|letter| letter.is_alphabetic()).count() > 1;
            items.contains([',', ';', '|'])
                && items.split([',', ';', '|']).any(is_word)
                && literal::parse(text).is_err()
        };
        let message = match target {
            _ if !self.compares_text || !self.target.is_raw_cell() => return Ok(()),
            Value::String(text) if is_list(text) => {
                "the target is a list written as text; for several right answers, write \"{{ row.NAME | fromlist }}\", \
                 and for this very text, \"{{ row.NAME | string }}\""
            }
            Value::String(text) if is_bare_list(text) => {
                "the target looks like a list with no quotes; for several right answers, split it, as in \
                 \"{{ row.NAME[1:-1].split(',') }}\", and for this very text, write \"{{ row.NAME | string }}\""
            }
            _ if target.is_object() || target.as_array().is_some_and(|items| items.iter().any(is_nested)) => {
                "the target holds a map or an inner list; name the part with the answers, as in \
                 \"{{ row.answers.text }}\", or pass it through `| tojson`"
            }
            _ => return Ok(()),
        };
        Err(Problem::at(&["target"], message))
    }

    /// An example has no epoch of its own. It goes by its position, since its file may lack the column of the ids.
    fn parts(
        &mut self,
        position: u64,
        row: &Row,
        read_file: ReadFile,
        epoch: Option<u32>,
    ) -> Result<SampleParts, Problem> {
        let mut context = self.renderer.context(row);
        let id = if epoch.is_some() { self.id(position, row)? } else { position.to_string() };
        context.sample_id = Some(&id);
        let given = self.target.value(&context)?.unwrap_or_default();
        let checked = self.check_target(&given, row);
        let mut target = target_of(given);
        let lettered =
            self.multiple_choice.as_ref().map(|multiple_choice| multiple_choice.letter(&context, &id, &target));
        let lettered = lettered.transpose()?.flatten();
        if let Some(lettered) = &lettered {
            target.clone_from(&lettered.target);
            self.forms_seen.add(lettered.forms_seen);
            if lettered.kept_order {
                self.notes.insert("rows with an option that refers to others by position are not shuffled".into());
            }
        } else {
            checked?;
        }
        context.epoch = epoch.or(Some(1));
        let input = self.input.value(&context.with(&id, &target))?.ok_or_else(|| no_input(row))?;
        if self.input.is_raw_cell() && input.as_str().is_some_and(holds_messages) {
            let message = "the input is a list of messages written as text; write \"{{ row.NAME | fromlist }}\", or \
                           \"{{ row.NAME | string }}\" to send this very text";
            return Err(Problem::at(&["input"], message));
        }
        let mut input = messages::input(input, read_file)?;
        let options = lettered.as_ref().map_or(&[][..], |lettered| &lettered.options);
        let question = self.examples.is_some().then(|| Question::of(row, &input, options));
        if let Some((multiple_choice, lettered)) = self.multiple_choice.as_ref().zip(lettered.as_ref()) {
            multiple_choice.show(lettered, &mut input)?;
        } else if self.compares_text && self.ignores_choices && needs_unseen_choices(row, &input, &target) {
            let message = "the target is a letter, and the model is not shown the row's `choices`; set this to true, \
                           or to false if it needs none";
            return Err(Problem::at(&["choices"], message));
        }
        Ok(SampleParts {
            id,
            input,
            target,
            choices: lettered.map(|lettered| lettered.options).unwrap_or_default(),
            question,
        })
    }

    fn note_unused_columns(&mut self, row: &Row) -> Result<(), Problem> {
        let is_filled = |name| {
            let found = columns::find(&row.fields, name).ok().flatten();
            found.is_some_and(|(_, value)| !value.is_null() && value != "" && *value != serde_json::json!({}))
        };
        while let Some(at) = self.unused_columns.iter().position(|(name, _)| is_filled(name)) {
            let (name, advice) = self.unused_columns[at];
            let message = format!("rows have `{name}`, which this eval does not use; {advice}");
            if self.has_bare_sandbox && matches!(name, "files" | "setup") {
                return Err(Problem::at(&["sandbox"], format!("{message}, or remove the column")));
            }
            self.notes.insert(message);
            self.unused_columns.remove(at);
        }
        Ok(())
    }
}

fn has_bare_sandbox(eval: &Eval) -> bool {
    let has_shell = eval.agent.is_some() || eval.tools.values().any(|tool| tool.builtin.as_deref() == Some("bash"));
    let mut sandboxes = eval.tasks().map(|task| task.sandbox);
    has_shell
        && sandboxes.all(|sandbox| {
            sandbox.files.is_empty() && sandbox.setup.is_none() && sandbox.kind() == SandboxKind::NoImage
        })
}

fn target_of(value: Value) -> Target {
    match value {
        Value::Array(targets) if targets.is_empty() => Target::One(String::new()),
        Value::Array(targets) => Target::Any(targets.into_iter().map(text_of).collect()),
        target => Target::One(text_of(target)),
    }
}

fn needs_unseen_choices(row: &Row, input: &Input, target: &Target) -> bool {
    let is_letter = |text: &String| matches!(text.trim().as_bytes(), [b'A'..=b'Z']);
    let options = || Options::read(columns::find(&row.fields, "choices").ok()??.1.clone()).ok();
    let is_shown = |text: &String| input.messages().iter().any(|message| message.content().contains(text));
    target.all().iter().all(is_letter) && options().is_some_and(|options| !options.texts.iter().all(is_shown))
}

fn holds_messages(text: &str) -> bool {
    text.starts_with('[') && literal::parse(text).is_ok_and(|list| list[0].get("role").is_some())
}

impl SampleParts {
    fn usual_answer(&self) -> String {
        let first = self.target.all().first().cloned().unwrap_or_default();
        if self.choices.is_empty() || first.is_empty() {
            first
        } else {
            format!("ANSWER: {}", self.target.all().join(","))
        }
    }
}

fn no_input(row: &Row) -> Problem {
    let columns: Vec<_> = row.fields.keys().take(20).map(|name| format!("`{}`", excerpt(name))).collect();
    let advice = "rename a column, or say which to use, as in `input: \"{{ row.question }}\"`";
    let header = if row.is_from_table { ". If the table has no header, set `dataset.columns`" } else { "" };
    Problem::at(&["input"], format!("there is no column `input` among [{}]; {advice}{header}", columns.join(", ")))
}
