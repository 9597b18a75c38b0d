//! Multiple choice: reads the options, works out which the target means, shuffles them and gives them letters.

use serde_json::Value;

use super::field::{Field, Known};
use super::{Problem, stable_hash, text_of};
use crate::faults::excerpt;
use crate::sample::{Input, Target};
use crate::spec::{ChoiceSettings, Choices, Eval, ScorerSpec, TargetForm};
use crate::transcript::Message;

const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";
const ASK_FOR_ONE: &str = "End your reply with a line `ANSWER: X`, where X is the letter of the correct option.";
const ASK_FOR_SEVERAL: &str =
    "End your reply with a line `ANSWER: X`, where X is the letters of all the correct options, separated by commas.";
const FORMS: [(TargetForm, &str); 3] =
    [(TargetForm::Letter, "letter"), (TargetForm::Text, "text"), (TargetForm::Index, "index")];

pub(super) struct Lettering {
    options: Field,
    /// Whether the eval asked for it, so that a row with no options is a fault.
    required: bool,
    form: Option<TargetForm>,
    instruction: Option<String>,
    seed: Option<u64>,
}

pub(super) struct Lettered {
    /// In the order shown.
    pub options: Vec<String>,
    pub target: Target,
    /// The lowest target that was taken for a position from 0 with no word from the eval.
    pub assumed_index: Option<usize>,
}

impl Lettering {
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

    pub fn letter(&self, known: &Known, id: &str, target: &Target) -> Result<Option<Lettered>, Problem> {
        let options = options(self.options.value(known)?.unwrap_or_default())?;
        match options.len() {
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
        let (mut right, mut assumed_index) = (Vec::new(), None);
        for named in target.all().iter().map(|named| named.trim()).filter(|named| !named.is_empty()) {
            let (form, positions) = self.resolve(named, &options)?;
            if self.form.is_none() && form == TargetForm::Index {
                assumed_index = positions.iter().copied().chain(assumed_index).min();
            }
            right.extend(positions);
        }
        let mut shown: Vec<_> = options.into_iter().enumerate().collect();
        if let Some(seed) = self.seed {
            shown.sort_by_cached_key(|(was, _)| stable_hash([&seed.to_le_bytes()[..], id.as_bytes(), &[*was as u8]]));
        }
        let letters = LETTERS.chars().zip(&shown).filter(|(_, (was, _))| right.contains(was));
        let letters: Vec<_> = letters.map(|(letter, _)| letter.to_string()).collect();
        let target = if letters.len() > 1 { Target::Any(letters) } else { Target::One(letters.concat()) };
        Ok(Some(Lettered { options: shown.into_iter().map(|(_, option)| option).collect(), target, assumed_index }))
    }

    /// The positions that a target names. Every way of reading it must give the same ones.
    fn resolve(&self, target: &str, options: &[String]) -> Result<(TargetForm, Vec<usize>), String> {
        let stated = self.form.map(|form| (form, ""));
        let forms = if stated.is_some() { stated.as_slice() } else { &FORMS };
        let mut readings = forms.iter().filter_map(|&(form, name)| Some((form, name, read(form, target, options)?)));
        let target = excerpt(target);
        let Some((form, name, positions)) = readings.next() else {
            let hint = match self.form {
                None => "; give a letter, an index from 0 or an option's text, or set `choices: {target: number}`",
                Some(_) => " in the way that `choices.target` says",
            };
            return Err(format!("the target `{target}` names none of the {} choices{hint}", options.len()));
        };
        if let Some((_, other, _)) = readings.find(|(.., others)| *others != positions) {
            return Err(format!(
                "the target `{target}` means one option as {name} and another as {other}; \
                 say which with `choices: {{target: {name}}}` or `choices: {{target: {other}}}`"
            ));
        } else if form == TargetForm::Text && positions.len() > 1 {
            return Err(format!("the target `{target}` is the text of {} options", positions.len()));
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
        question.push_str(if question.ends_with('\n') { "\n" } else { "\n\n" });
        question.extend(LETTERS.chars().zip(&lettered.options).map(|(letter, option)| format!("{letter}) {option}\n")));
        question.push('\n');
        let usual = if lettered.target.all().len() > 1 { ASK_FOR_SEVERAL } else { ASK_FOR_ONE };
        question.push_str(self.instruction.as_deref().unwrap_or(usual));
        Ok(())
    }
}

fn options(value: Value) -> Result<Vec<String>, String> {
    let items = match value {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        Value::String(text) if text.trim_start().starts_with('[') => serde_json::from_str(&text)
            .map_err(|_| format!("the choices `{}` are not a JSON list, with double quotes", excerpt(&text)))?,
        // As in `1,000, 2,000`.
        Value::String(text) if text.contains(", ") && text.trim_end_matches(',').replace(", ", "").contains(',') => {
            return Err(format!("not every comma in the choices `{}` ends one; write a JSON list", excerpt(&text)));
        }
        Value::String(text) if text.contains(',') => text.split(',').map(Value::from).collect(),
        Value::String(text) => text.split_whitespace().map(Value::from).collect(),
        Value::Object(by_letter)
            if by_letter.keys().map(|key| position_of_letter(key)).eq((0..by_letter.len()).map(Some)) =>
        {
            by_letter.into_values().collect()
        }
        other => return Err(format!("the choices must be a list, not `{}`", excerpt(&other.to_string()))),
    };
    if items.iter().any(|item| item.is_array() || item.is_object()) {
        return Err("each of the choices must be text".into());
    }
    let mut options: Vec<_> = items.into_iter().map(|item| text_of(item).trim().to_owned()).collect();
    options.truncate(options.iter().rposition(|option| !option.is_empty()).map_or(0, |last| last + 1));
    match options.iter().position(String::is_empty) {
        Some(blank) => Err(format!("choice {} is empty, and a later one is not", blank + 1)),
        None => Ok(options),
    }
}

fn read(form: TargetForm, target: &str, options: &[String]) -> Option<Vec<usize>> {
    let matching = |fits: &dyn Fn(&String) -> bool| {
        Some((0..options.len()).filter(|at| fits(&options[*at])).collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    // A column of whole numbers with a gap in it is saved as floats.
    let whole = || target.strip_suffix(".0").unwrap_or(target).parse::<usize>().ok();
    let positions = match form {
        TargetForm::Letter => positions_of_letters(target)?,
        TargetForm::Index => vec![whole()?],
        TargetForm::Number => vec![whole()?.checked_sub(1)?],
        TargetForm::Text => matching(&|option| option == target)
            .or_else(|| matching(&|option| option.to_lowercase() == target.to_lowercase()))?,
    };
    positions.iter().all(|position| *position < options.len()).then_some(positions)
}

/// Of one letter, `A, C` or `AC`. Letters that run together must be in order, so that few words pass for them.
pub(crate) fn positions_of_letters(text: &str) -> Option<Vec<usize>> {
    let letters = text.trim().as_bytes();
    if letters.iter().all(u8::is_ascii_uppercase) && letters.is_sorted_by(|first, second| first < second) {
        return Some(letters.iter().map(|letter| usize::from(letter - b'A')).collect());
    }
    text.split(',').map(position_of_letter).collect()
}

/// Of `B`, `b`, `(B)` or `B.`.
fn position_of_letter(text: &str) -> Option<usize> {
    match text.trim().trim_start_matches('(').trim_end_matches([')', '.']).as_bytes() {
        [letter] => LETTERS.bytes().position(|known| known.eq_ignore_ascii_case(letter)),
        _ => None,
    }
}
