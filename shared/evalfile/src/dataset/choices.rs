//! Multiple choice: reads the options, works out which the target means, shuffles them and gives them letters.

use evalq_core::diagnostics::excerpt;
use evalq_core::plan::ScorerSpec;
use evalq_core::reading::letters::{position_of_letter, positions_of_letters, without_marks};
use evalq_core::sample::{Input, Target};
use evalq_core::transcript::Message;
use serde_json::Value;

use super::field::{Field, SampleContext};
use super::options::{self, Options};
use super::{Problem, stable_hash, text_of};
use crate::literal;
use crate::spec::{ChoiceSettings, Choices, Eval, TargetForm};

const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";
const ASK_FOR_ONE: &str = "End your reply with a line `ANSWER: X`, where X is the letter of the correct option.";
const ASK_FOR_SEVERAL: &str =
    "End your reply with a line `ANSWER: X`, where X is the letters of all the correct options, separated by commas.";
const FORMS: [(TargetForm, &str); 3] =
    [(TargetForm::Letter, "letter"), (TargetForm::Text, "text"), (TargetForm::Index, "index")];
/// Where the row numbers its options itself, a number is one of those.
const FORMS_WITH_NUMBERS: [(TargetForm, &str); 2] = [(TargetForm::Label, "label"), (TargetForm::Text, "text")];

pub(super) struct MultipleChoice {
    options: Field,
    /// Whether the eval asked for it, so that a row with no options is an error.
    required: bool,
    form: Option<TargetForm>,
    instruction: Option<String>,
    seed: Option<u64>,
}

pub(super) struct Lettered {
    /// In the order shown.
    pub options: Vec<String>,
    pub target: Target,
    pub forms_seen: FormsSeen,
    /// Whether `shuffle` left the options as they were, since one refers to others by position.
    pub kept_order: bool,
}

/// How targets named their options, where neither the eval nor the rows' labels say. One row cannot show whether
/// numbers count from 0, so this is gathered over all of them.
#[derive(Clone, Copy, Default)]
pub(super) struct FormsSeen {
    letters: bool,
    numbers: bool,
    zero: bool,
}

impl FormsSeen {
    pub fn add(&mut self, other: Self) {
        self.letters |= other.letters;
        self.numbers |= other.numbers;
        self.zero |= other.zero;
    }

    /// Why the numbers cannot be taken to count from 0.
    pub fn why_not_from_zero(self) -> Option<&'static str> {
        match self {
            Self { numbers: false, .. } | Self { zero: true, letters: false, .. } => None,
            Self { letters: true, .. } => Some(
                "some targets are letters and some are numbers; if 1 means A, set `choices: {target: label}`, and else \
                 make them all of one kind",
            ),
            _ => Some(
                "the targets are positions among the choices, and none is 0, so they may count from 0 or from 1; say \
                 which with `choices: {target: index}` or `choices: {target: number}`",
            ),
        }
    }
}

impl MultipleChoice {
    /// With no `choices` key, a row's own are lettered for the `choice` scorer, unless the input shows them itself.
    pub fn of(eval: &Eval, input: &Field) -> Result<Option<Self>, Problem> {
        let seed = eval.shuffle.and_then(|shuffle| shuffle.seed());
        let scored = eval.tasks().flat_map(|task| task.scorers.values()).any(|s| matches!(s, ScorerSpec::Choice {}));
        let from = |options| ChoiceSettings { options, ..ChoiceSettings::default() };
        let settings = match eval.choices.clone() {
            Some(Choices::From(template)) => from(Some(template.into())),
            Some(Choices::Each(templates)) => from(Some(templates.into())),
            Some(Choices::Detailed(settings)) => settings,
            Some(Choices::FromRow(true)) => from(None),
            None if (scored || seed.is_some()) && !input.reads("choices") => from(None),
            _ if seed.is_some() => {
                return Err(Problem::at(&["shuffle"], "only options that `choices` letters can be shuffled"));
            }
            _ => return Ok(None),
        };
        let ChoiceSettings { options, target: form, instruction } = settings;
        let required = eval.choices.is_some() || seed.is_some();
        Ok(Some(Self { options: Field::of_expression("choices", options), required, form, instruction, seed }))
    }

    pub fn letter(&self, context: &SampleContext, id: &str, target: &Target) -> Result<Option<Lettered>, Problem> {
        let options = Options::read(self.options.value(context)?.unwrap_or_default())?;
        match options.texts.len() {
            0 if !self.required => return Ok(None),
            0 if self.seed.is_some() => {
                return Err(
                    "the row has no `choices` for `shuffle` to mix; to pick rows by chance, use `dataset.sample`"
                        .into(),
                );
            }
            0 | 1 => return Err("the row needs at least two `choices`".into()),
            count if count > LETTERS.len() => return Err(format!("the row has {count} choices, and 26 at most").into()),
            _ => {}
        }
        let (mut right, mut forms_seen) = (Vec::new(), FormsSeen::default());
        for named in self.named_by(target, &options)? {
            let (form, positions) = self.resolve(&named, &options)?;
            if self.form.is_none() {
                let numbers = form == TargetForm::Index;
                forms_seen.add(FormsSeen {
                    letters: form == TargetForm::Letter,
                    numbers,
                    zero: numbers && positions == [0],
                });
            }
            right.extend(positions);
        }
        let kept_order = self.seed.is_some() && options.refer_to_positions();
        let mut shown: Vec<_> = options.texts.into_iter().enumerate().collect();
        if let Some(seed) = self.seed.filter(|_| !kept_order) {
            shown.sort_by_cached_key(|(was, _)| stable_hash([&seed.to_le_bytes()[..], id.as_bytes(), &[*was as u8]]));
        }
        let letters = LETTERS.chars().zip(&shown).filter(|(_, (was, _))| right.contains(was));
        let letters: Vec<_> = letters.map(|(letter, _)| letter.to_string()).collect();
        let target = if letters.len() > 1 { Target::Any(letters) } else { Target::One(letters.concat()) };
        Ok(Some(Lettered {
            options: shown.into_iter().map(|(_, option)| option).collect(),
            target,
            forms_seen,
            kept_order,
        }))
    }

    /// Each right option as the target names it. A text may hold a list of them.
    fn named_by(&self, target: &Target, options: &Options) -> Result<Vec<String>, String> {
        let named = match target {
            Target::One(text) if read(TargetForm::Text, text.trim(), options).is_none() => {
                match literal::list_in(text) {
                    Ok(Value::Array(items)) => items.into_iter().map(text_of).collect(),
                    _ => vec![text.clone()],
                }
            }
            _ => target.all().to_vec(),
        };
        let is_mark = |name: &String| matches!(name.trim().trim_end_matches(".0"), "0" | "1");
        if self.form.is_none() && named.len() == options.texts.len() && named.iter().all(is_mark) {
            return Err("the target has a 0 or 1 for each option; give the positions of the right ones instead".into());
        }
        Ok(named.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect())
    }

    /// The positions that a target names. Every way of reading it must give the same ones.
    fn resolve(&self, target: &str, options: &Options) -> Result<(TargetForm, Vec<usize>), String> {
        let stated = self.form.map(|form| (form, ""));
        let forms = match stated {
            Some(_) => stated.as_slice(),
            None if options.labels.iter().any(|label| label.contains(char::is_numeric)) => &FORMS_WITH_NUMBERS,
            None => &FORMS,
        };
        let mut readings = forms.iter().filter_map(|&(form, name)| Some((form, name, read(form, target, options)?)));
        let target = excerpt(target);
        let Some((form, name, positions)) = readings.next() else {
            let hint = match self.form {
                None => {
                    "; give a letter, an index from 0 or an option's text, or set `choices: {target: number}` for \
                     positions from 1, or `label` for those mixed with letters"
                }
                Some(_) => " in the way that `choices.target` says",
            };
            return Err(format!("the target `{target}` names none of the {} choices{hint}", options.texts.len()));
        };
        if let Some((_, other, _)) = readings.find(|(.., others)| *others != positions) {
            return Err(format!(
                "the target `{target}` means one option as {name} and another as {other}; \
                 say which with `choices: {{target: {name}}}` or `choices: {{target: {other}}}`"
            ));
        } else if form == TargetForm::Text && positions.len() > 1 {
            return Err(format!("the target `{target}` is the text of {} options", positions.len()));
        } else if matches!(form, TargetForm::Index | TargetForm::Number) && options.were_reordered {
            return Err(format!(
                "the target `{target}` is a position, and the choices' own labels are out of order; give a label or \
                 an option's text"
            ));
        }
        Ok((form, positions))
    }

    /// Puts the options after the last thing that the user says.
    pub fn show(&self, lettered: &Lettered, input: &mut Input) -> Result<(), Problem> {
        let question = match input {
            Input::Text(text) => Some(text),
            Input::Messages(messages) => messages.iter_mut().rev().find_map(|message| match message {
                Message::User { content, .. } => Some(content),
                _ => None,
            }),
        };
        let question = question.ok_or("the input has no user message to put the choices in")?;
        if self.seed.is_some() && !lettered.kept_order && options::are_listed_in(question, &lettered.options) {
            let message =
                "the input lists the options itself, in their first order; take them out of it, or remove this";
            return Err(Problem::at(&["shuffle"], message));
        }
        question.push_str(if question.ends_with('\n') { "\n" } else { "\n\n" });
        question.extend(LETTERS.chars().zip(&lettered.options).map(|(letter, option)| format!("{letter}) {option}\n")));
        question.push('\n');
        let usual = if lettered.target.all().len() > 1 { ASK_FOR_SEVERAL } else { ASK_FOR_ONE };
        question.push_str(self.instruction.as_deref().unwrap_or(usual));
        Ok(())
    }
}

fn read(form: TargetForm, target: &str, Options { texts, labels, .. }: &Options) -> Option<Vec<usize>> {
    let matching = |among: &[String], fits: &dyn Fn(&String) -> bool| {
        Some((0..among.len()).filter(|at| fits(&among[*at])).collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    // A column of whole numbers with a gap in it is saved as floats.
    let whole = target.strip_suffix(".0").unwrap_or(target);
    let number = || whole.parse::<usize>().ok();
    let positions = match form {
        TargetForm::Letter => positions_of_letters(target)?,
        TargetForm::Index => vec![number()?],
        TargetForm::Number => vec![number()?.checked_sub(1)?],
        TargetForm::Label => matching(labels, &|label| without_marks(label) == without_marks(whole))
            .or_else(|| positions_of_letters(target))
            .or_else(|| Some(vec![number()?.checked_sub(1)?]).filter(|_| labels.first().is_none_or(|l| l != "0")))?,
        TargetForm::Text => matching(texts, &|text| text == target)
            .or_else(|| matching(texts, &|text| text.to_lowercase() == target.to_lowercase()))
            .or_else(|| {
                // As in `B) green`, where both parts must mean one option.
                let (label, text) = options::labelled(target)?;
                let at = labels.iter().position(|own| own == label).or_else(|| position_of_letter(label))?;
                (texts.get(at)? == text).then(|| vec![at])
            })?,
    };
    positions.iter().all(|position| *position < texts.len()).then_some(positions)
}
