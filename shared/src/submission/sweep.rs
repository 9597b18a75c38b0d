//! Turns `params` and `--set` into the values of each run.

use serde_json::{Map, Value, json};

use super::MAX_RUNS;
use crate::dataset::Problem;
use crate::faults::{excerpt, suggest};
use crate::spec::Eval;
use crate::template::sole_expression;

type Params = Map<String, Value>;

/// Of a value that is copied into `generate`.
const MAX_SETTING_BYTES: usize = 256;

/// Every combination of the lists in `params`, with the last varying fastest.
pub(super) fn combinations(params: &Params, set: &[(String, String)], models: usize) -> Result<Vec<Params>, Problem> {
    if let Some((name, _)) = set.iter().find(|(name, _)| !params.contains_key(name)) {
        let hint = suggest(name, params.keys().map(String::as_str));
        return Err(Problem::at(&["params"], format!("--set names `{}`, which is not here{hint}", excerpt(name))));
    }
    let mut combinations = vec![Params::new()];
    for (name, declared) in params {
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

/// Gives the eval one combination. A `generate` value that is just `{{ params.NAME }}` is filled in too.
pub(super) fn apply(eval: &mut Eval, params: Params) -> Result<(), Problem> {
    for (key, value) in &mut eval.generate {
        let expression = value.as_str().and_then(sole_expression);
        let Some(name) = expression.and_then(|expression| expression.trim().strip_prefix("params.")) else { continue };
        let refuse = |cause| Problem::at(&["generate", key], format!("`params.{}` {cause}", excerpt(name)));
        let unknown = || refuse(format!("is undefined{}", suggest(name, params.keys().map(String::as_str))));
        let given = params.get(name).ok_or_else(unknown)?;
        if given.to_string().len() > MAX_SETTING_BYTES {
            return Err(refuse(format!("is over the limit of {MAX_SETTING_BYTES} bytes for a setting")));
        }
        *value = given.clone();
    }
    eval.params = params;
    Ok(())
}

/// The values of an upload, which makes one run.
pub(super) fn only(params: &Params) -> Result<Params, Problem> {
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
