//! The eval file's `reduce`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_with::SerializeDisplay;

use super::rules;

/// How a sample's epochs become one value: `mean`, `max` or `pass_at_K`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, SerializeDisplay, Deserialize, JsonSchema)]
#[strum(serialize_all = "lowercase")]
#[serde(try_from = "String")]
#[schemars(transform = rules::reduce)]
pub enum Reduce {
    #[default]
    Mean,
    Max,
    #[strum(to_string = "pass_at_{0}")]
    PassAt(u32),
}

impl TryFrom<String> for Reduce {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match (text.as_str(), text.strip_prefix("pass_at_").map(str::parse)) {
            ("mean", _) => Ok(Self::Mean),
            ("max", _) => Ok(Self::Max),
            (_, Some(Ok(k @ 1..))) => Ok(Self::PassAt(k)),
            _ => Err(format!("`{text}` is not `mean`, `max` or `pass_at_K`, such as `pass_at_3`")),
        }
    }
}
