//! The eval file's `reduce`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::SerializeDisplay;
use smart_default::SmartDefault;

use super::rules;

/// How a sample's epochs become one value: `mean`, `max` or `pass_at_K`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, SerializeDisplay, Deserialize, JsonSchema,
)]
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

/// One, or a list whose first gives a score's `mean`.
#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Reductions {
    #[default]
    One(Reduce),
    Several(Vec<Reduce>),
}

impl Reductions {
    pub fn all(&self) -> &[Reduce] {
        match self {
            Self::One(reduce) => std::slice::from_ref(reduce),
            Self::Several(all) => all,
        }
    }

    pub fn first(&self) -> Reduce {
        self.all().first().copied().unwrap_or_default()
    }

    /// The fewest epochs that give each of them a value.
    pub fn least_epochs(&self) -> u32 {
        self.all().iter().map(|reduce| if let Reduce::PassAt(k) = reduce { *k } else { 1 }).max().unwrap_or(1)
    }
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
