//! The eval file's `scorers` and `require`.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Files, PythonFunction, SandboxSpec, Seconds, StepStrategy, Template, Verifier, rules};
use crate::exact_json::ExactJson;
use crate::reading::pattern::Pattern;
use crate::sample::Target;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum ScorerSpec {
    Exact {},
    Includes {
        /// Also finds the target inside a word or a number.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        partial: bool,
    },
    Numeric {},
    Choice {},
    F1 {},
    Regex(RegexScorer),
    Json(JsonScorer),
    Judge(Box<JudgeScorer>),
    Command(Box<CommandScorer>),
    Python(PythonFunction),
    /// The rewards that a Harbor task's steps gave.
    Steps {
        strategy: StepStrategy,
    },
    /// A scorer that is compiled into the worker.
    Custom(Custom),
}

/// A solver or a scorer that is compiled into the worker.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Custom {
    pub name: String,
    /// Its own settings. One named `model` is a model that it calls.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub options: Map<String, Value>,
}

impl Custom {
    pub fn model(&self) -> Option<&str> {
        self.options.get("model")?.as_str()
    }
}

impl ScorerSpec {
    /// The model that it calls.
    pub fn model(&self) -> Option<&str> {
        match self {
            Self::Judge(judge) => Some(&judge.model),
            Self::Custom(custom) => custom.model(),
            _ => None,
        }
    }

    /// Whether it is users' code, which may look into the agent's sandbox, and give named values.
    pub fn is_code(&self) -> bool {
        matches!(self, Self::Python(_) | Self::Custom(_))
    }

    /// Whether a 0 that comes with no named values, as after a timeout, counts as 0 for each of them.
    pub fn zero_counts_for_named_values(&self) -> bool {
        self.is_code() || matches!(self, Self::Command(command) if command.value == ValueFrom::Json)
    }

    /// Whether a sample with no target could only be scored wrongly.
    pub fn needs_target(&self) -> bool {
        match self {
            Self::Exact {} | Self::Includes { .. } | Self::Numeric {} | Self::Choice {} | Self::F1 {} => true,
            Self::Regex(scorer) if scorer.ignore_target => false,
            // Asked for each row, so this parses the pattern and does not compile it.
            Self::Regex(scorer) => {
                regex_syntax::parse(&scorer.pattern).is_ok_and(|parsed| parsed.properties().explicit_captures_len() > 0)
            }
            Self::Json(_) | Self::Judge(_) | Self::Command(_) | Self::Python(_) | Self::Custom { .. } => false,
            Self::Steps { .. } => false,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegexScorer {
    /// A group of the first match must equal a target. With no groups the match itself must, if the eval has targets.
    pub pattern: String,
    /// The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignore_case: Option<bool>,
    /// Checks only the form of the output, whatever the target is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignore_target: bool,
}

impl RegexScorer {
    pub fn compile(&self) -> Result<Pattern, String> {
        Pattern::new(&self.pattern, self.ignore_case.unwrap_or(true))
    }
}

/// The output holds JSON that fits `schema`, where there is one, and equals a target, where there is one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JsonScorer {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Value>,
    /// Checks only the form of the output, whatever the target is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignore_target: bool,
}

impl JsonScorer {
    /// The values that the output may equal. With none, any will do.
    pub fn expected(&self, target: &Target) -> Result<Vec<ExactJson>, &'static str> {
        let texts = target.all().iter().map(|text| text.trim()).filter(|text| !text.is_empty() && !self.ignore_target);
        // Beside a schema, words are another scorer's target.
        let is_words = |text: &str| !text.starts_with(['{', '[']) && serde_json::from_str::<Value>(text).is_err();
        let texts = texts.filter(|text| self.schema.is_none() || !is_words(text));
        let mut values: Vec<ExactJson> =
            texts.map(str::parse).collect::<Result<_, _>>().map_err(|_| "the target is not JSON")?;
        if matches!(target, Target::Any(_)) && !values.is_empty() {
            if !values.iter().all(|value| matches!(value, ExactJson::Map(_) | ExactJson::List(_))) {
                return Err("the target is a list, which could be one JSON answer or several");
            }
            values.push(ExactJson::List(values.clone()));
        }
        Ok(values)
    }
}

/// It has a `rubric`, around which evalq writes the prompt, or a `prompt` of its own.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JudgeScorer {
    pub model: String,
    pub rubric: Option<Template>,
    /// Sent as it is written.
    pub prompt: Option<Template>,
    /// For `prompt`: a system message before it.
    pub system: Option<Template>,
    /// For `prompt`: the value of each label that the judge may give.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub grades: IndexMap<String, f64>,
    /// For `prompt`: a regular expression that finds the label or the rating, in its group if it has one.
    pub pattern: Option<String>,
    /// For `prompt`: the field of the judge's JSON that holds the label or the rating.
    pub field: Option<String>,
    /// The lowest and highest rating, which is then the score. Without it a rubric's verdict is 1 or 0.
    pub scale: Option<Scale>,
    #[serde(default)]
    pub sees: Sees,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub generate: Map<String, Value>,
}

/// `[low, high]`, or the highest rating of a scale that starts at 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Scale {
    UpTo(f64),
    Between([f64; 2]),
}

impl Scale {
    pub fn ends(self) -> [f64; 2] {
        match self {
            Self::UpTo(high) => [0.0, high],
            Self::Between(ends) => ends,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Sees {
    #[default]
    Output,
    /// The tool calls, without the system prompt, the reasoning or the prose around them.
    Actions,
    Transcript,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CommandScorer {
    pub run: Option<String>,
    /// A file beside the eval, run by its shebang.
    pub script: Option<String>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, Template>,
    pub stdin: Option<Template>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub files: Files,
    /// The default is 180.
    #[schemars(transform = rules::seconds)]
    pub timeout: Option<Seconds>,
    pub user: Option<String>,
    #[serde(rename = "where")]
    pub place: Place,
    /// For `clean`: the paths to copy from the agent's sandbox.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub carry: Vec<String>,
    /// For `clean`: a sandbox other than the eval's.
    pub sandbox: Option<SandboxSpec>,
    /// For `live`: the service to run in.
    #[serde(rename = "in")]
    pub service: Option<String>,
    pub value: ValueFrom,
    /// Programs and modules that are the agent's to supply, so that one which is missing scores 0.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub agent_supplies: Vec<String>,
    /// evalq writes this for a Harbor task's verifier.
    #[schemars(with = "Option<Value>")]
    pub harbor: Option<Verifier>,
}

impl CommandScorer {
    /// The first key whose content the agent could read, if the scorer ran while the agent is at work.
    pub fn exposed_key(&self) -> Option<&'static str> {
        let beside_agent = self.service.as_deref().is_none_or(|service| service == "main");
        let keys = [
            ("files", !self.files.is_empty()),
            ("script", beside_agent && self.script.is_some()),
            ("env", beside_agent && !self.env.is_empty()),
            ("stdin", beside_agent && self.stdin.is_some()),
        ];
        keys.into_iter().find_map(|(key, exposed)| (exposed && self.place == Place::Live).then_some(key))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// A copy of the agent's files, with none of its processes.
    #[default]
    Snapshot,
    /// The agent's own sandbox.
    Live,
    /// A fresh sandbox with only `carry` copied in.
    Clean,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ValueFrom {
    /// 1 when the command exits with 0.
    #[default]
    Exit,
    /// The number on the last line of standard output.
    Stdout,
    /// Named values and an explanation, as JSON on standard output.
    Json,
    /// Harbor's reward file in `/logs/verifier`.
    Reward,
}

/// A gate for CI: the run exits with 4 when it is missed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Require {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_errored: Option<u64>,
    #[serde(flatten)]
    pub scores: IndexMap<String, Requirement>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Requirement {
    pub min: Option<f64>,
    /// A run that this one must not be significantly worse than.
    pub no_worse_than: Option<String>,
}
