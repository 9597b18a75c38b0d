//! Turns `params` and `--set` into the values of each run.

use evalq_core::diagnostics::{excerpt, suggest};
use evalq_core::plan::{ScorerSpec, User};
use serde_json::{Map, Value, json};

use super::MAX_RUNS;
use crate::dataset::Problem;
use crate::spec::{Eval, GENERATE_KEYS};
use crate::template::sole_expression;
use crate::text::is_in_word;

type Params = Map<String, Value>;

/// Of a value that is copied into `generate`.
const MAX_SETTING_BYTES: usize = 256;

/// Every combination of the lists in `params`, with the last varying fastest.
pub(super) fn combinations(eval: &Eval, set: &[(String, String)], models: usize) -> Result<Vec<Params>, Problem> {
    let mut params = eval.params.clone();
    for (name, _) in set.iter().filter(|(name, _)| !eval.params.contains_key(name)) {
        if !is_read(eval, name) {
            let hint = suggest(name, eval.params.keys().map(String::as_str));
            return Err(Problem::at(&["params"], format!("--set names `{}`, which is not here{hint}", excerpt(name))));
        }
        params.insert(name.clone(), Value::Null);
    }
    let mut combinations = vec![Params::new()];
    for (name, declared) in &params {
        let mut values = declared.as_array().cloned().unwrap_or_else(|| vec![declared.clone()]);
        let given: Vec<_> =
            set.iter().filter(|(given, _)| given == name).map(|(_, text)| typed(text, &values)).collect();
        if !given.is_empty() {
            values =
                given.into_iter().collect::<Result<_, _>>().map_err(|cause| Problem::at(&["params", name], cause))?;
        }
        if combinations.len() * values.len() * models > MAX_RUNS {
            return Err(Problem::at(&["params", name], format!("the sweep is over the limit of {MAX_RUNS} runs")));
        }
        // The last value takes the combination itself, so that many single values copy nothing.
        let extend = |before: Params| {
            std::iter::repeat_n(before, values.len()).zip(&values).map(|(mut params, value)| {
                params.insert(name.clone(), value.clone());
                params
            })
        };
        combinations = combinations.into_iter().flat_map(extend).collect();
    }
    Ok(combinations)
}

/// For a rescore: the values that shaped the generation stay those of the original run.
pub(super) fn keep_original(eval: &mut Eval, original: &Params) {
    if original.is_empty() {
        return;
    }
    let (dataset, scorers, target, group_by, cluster_by) = Default::default();
    let mut generation = Eval { dataset, scorers, target, group_by, cluster_by, ..eval.clone() };
    generation.overrides.values_mut().for_each(|parts| parts.scorers = None);
    eval.params.extend(pinned(original).into_iter().filter(|(name, _)| is_read(&generation, name)));
}

/// A note for each swept name that no template reads. A script may, but a provider never sees it.
pub(super) fn unread(eval: &Eval, combinations: &[Params]) -> Result<Vec<String>, Problem> {
    let Some((first, others)) = combinations.split_first() else { return Ok(Vec::new()) };
    let swept = first.iter().filter(|(name, value)| others.iter().any(|other| other.get(*name) != Some(value)));
    let note = |(name, _): (&String, _)| {
        let template = format!("{{{{ params.{} }}}}", excerpt(name));
        if GENERATE_KEYS.contains(&name.as_str()) {
            let message = format!("this never reaches the model; add `generate: {{{name}: \"{template}\"}}`");
            return Err(Problem::at(&["params", name], message));
        }
        Ok(format!("no template reads `{template}`, so the model is asked the same for each value"))
    };
    swept.filter(|(name, _)| !is_read(eval, name)).map(note).collect()
}

fn is_read(eval: &Eval, name: &str) -> bool {
    let text = json!(eval).to_string();
    let mut uses = text.split("params").skip(1).filter(|rest| rest.starts_with(['.', '[']));
    uses.any(|rest| {
        let rest = rest.trim_start_matches(".get(").trim_start_matches(['.', '[', '\'', '\\', '"']);
        rest.strip_prefix(name).is_some_and(|after| !after.starts_with(is_in_word))
    })
}

/// `--set` gives a value of the kind that the file has, so that `007` stays text and `False` is not true.
fn typed(text: &str, declared: &[Value]) -> Result<Value, String> {
    let parsed = serde_json::from_str::<Value>(text).ok();
    let expected = |kind| format!("--set gives `{}`, where the eval has {kind}", excerpt(text));
    if declared.iter().any(Value::is_null) {
        Ok(parsed.unwrap_or_else(|| text.into()))
    } else if declared.iter().all(Value::is_string) {
        Ok(text.into())
    } else if declared.iter().all(Value::is_boolean) {
        text.to_lowercase().parse().map(Value::Bool).map_err(|_| expected("true or false"))
    } else if declared.iter().all(Value::is_number) {
        parsed.filter(Value::is_number).ok_or_else(|| expected("a number"))
    } else {
        Ok(parsed.unwrap_or_else(|| text.into()))
    }
}

/// Gives the eval one combination. A value in a `generate` that is just `{{ params.NAME }}` is filled in too.
pub(super) fn apply(eval: &mut Eval, params: Params) -> Result<(), Problem> {
    let own =
        eval.overrides.iter_mut().filter_map(|(id, own)| Some((vec!["overrides", id.as_str()], own.scorers.as_mut()?)));
    let judges = [(vec![], &mut eval.scorers)].into_iter().chain(own).flat_map(|(holder, scorers)| {
        scorers.iter_mut().filter_map(move |(name, scorer)| match scorer {
            ScorerSpec::Judge(judge) => {
                Some(([&holder[..], &["scorers", name.as_str()]].concat(), &mut judge.generate))
            }
            _ => None,
        })
    });
    let monitor = eval.monitor.iter_mut().map(|monitor| (vec!["monitor"], &mut monitor.generate));
    let user = eval.user.iter_mut().filter_map(|user| match user {
        User::Model { generate, .. } => Some((vec!["user"], generate)),
        _ => None,
    });
    for (holder, generate) in [(vec![], &mut eval.generate)].into_iter().chain(judges).chain(monitor).chain(user) {
        for (key, value) in generate {
            fill(value, &params).map_err(|cause| Problem::at(&[&holder[..], &["generate", key]].concat(), cause))?;
        }
    }
    eval.params = params;
    Ok(())
}

fn fill(value: &mut Value, params: &Params) -> Result<(), String> {
    let text = match value {
        Value::Array(items) => return items.iter_mut().try_for_each(|item| fill(item, params)),
        Value::Object(entries) => return entries.values_mut().try_for_each(|entry| fill(entry, params)),
        Value::String(text) => text,
        _ => return Ok(()),
    };
    let Some(expression) = sole_expression(text) else { return Ok(()) };
    let name = expression.trim().strip_prefix("params.").ok_or("only `{{ params.NAME }}` can be filled in here")?;
    let refuse = |cause| format!("`params.{}` {cause}", excerpt(name));
    let unknown = || refuse(format!("is undefined{}", suggest(name, params.keys().map(String::as_str))));
    let given = params.get(name).ok_or_else(unknown)?;
    if given.to_string().len() > MAX_SETTING_BYTES {
        return Err(refuse(format!("is over the limit of {MAX_SETTING_BYTES} bytes for a setting")));
    }
    *value = given.clone();
    Ok(())
}

/// The values of an upload, which makes one run.
pub(super) fn single_values(params: &Params) -> Result<Params, Problem> {
    let single = |(name, value): (&String, &Value)| match value.as_array().map(Vec::as_slice) {
        None => Ok((name.clone(), value.clone())),
        Some([value]) => Ok((name.clone(), value.clone())),
        Some(_) => Err(Problem::at(&["params", name], "an upload makes one run, so give one value")),
    };
    params.iter().map(single).collect()
}

/// The form in which one run's values make just that run again.
pub(super) fn pinned(params: &Params) -> Params {
    let pin = |value: &Value| if value.is_array() { json!([value]) } else { value.clone() };
    params.iter().map(|(name, value)| (name.clone(), pin(value))).collect()
}
