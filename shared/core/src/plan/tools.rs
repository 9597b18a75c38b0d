//! A plan's tools. Each entry's kind is worked out here, once.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    Expression, FunctionTool, LibraryTool, OfferedScorer, PythonFunction, ScorerSpec, Seconds, Submit, Template,
    ToolEntry,
};

pub const SUBMIT: &str = "submit";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToolSpec {
    pub source: ToolSource,
    pub description: Option<Template>,
    pub when: Option<Expression>,
    pub watch: Vec<String>,
    pub deny: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolSource {
    Command(CommandTool),
    Function(FunctionTool),
    RunScorer(ScorerOffer),
    Submit {
        message: String,
        takes_answer: bool,
    },
    /// Run by the provider.
    Native {
        name: String,
        options: Map<String, Value>,
    },
    /// Compiled into the worker, under this name.
    Custom(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandTool {
    /// The schema of the arguments, and what gets them. `None` is `bash`, whose argument is the program.
    pub program: Option<(Value, Source)>,
    pub timeout: Option<Seconds>,
    pub user: Option<String>,
    pub max_output: Option<usize>,
    pub service: Option<String>,
}

/// Where a program's text is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Shell(String),
    /// A script among the run's assets.
    Asset(String),
    /// A script from the library.
    Stored {
        path: String,
        text: String,
    },
}

impl Source {
    /// Of an entry that has either `run` or `script`.
    pub fn of(run: Option<&String>, script: Option<&String>) -> Self {
        script.cloned().map_or_else(|| Self::Shell(run.cloned().unwrap_or_default()), Self::Asset)
    }
}

/// What `run_scorer` offers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScorerOffer {
    /// `None` is all of the task's.
    scorers: Option<Vec<OfferedScorer>>,
    default_max_calls: Option<u32>,
    feedback: Option<bool>,
    /// Of the feedback.
    pub max_output: Option<usize>,
}

impl ScorerOffer {
    /// `None` for an entry of another kind.
    pub fn of(entry: &ToolEntry) -> Option<Self> {
        let ToolEntry { ref scorers, default_max_calls, feedback, max_output, .. } = *entry;
        let offer = || Self { scorers: scorers.clone(), default_max_calls, feedback, max_output };
        (entry.builtin.as_deref() == Some("run_scorer")).then(offer)
    }

    /// For a task with these scorers, with the defaults filled in.
    pub fn among(&self, scorers: &IndexMap<String, ScorerSpec>) -> Vec<OfferedScorer> {
        let all = || scorers.keys().map(|name| OfferedScorer { name: name.clone(), ..Default::default() }).collect();
        let with_defaults = |offered: OfferedScorer| OfferedScorer {
            max_calls: offered.max_calls.or(self.default_max_calls),
            feedback: offered.feedback.or(self.feedback).or(Some(false)),
            ..offered
        };
        self.scorers.clone().unwrap_or_else(all).into_iter().map(with_defaults).collect()
    }
}

/// Leaves out a library entry that `library` lacks, as in a plan that is only checked.
pub fn compile_tools(
    entries: &IndexMap<String, ToolEntry>,
    library: &IndexMap<String, LibraryTool>,
    submit: &Submit,
) -> IndexMap<String, ToolSpec> {
    let compiled = entries.iter().filter_map(|(key, entry)| Some((key.clone(), compile(entry, library.get(key))?)));
    let submit = submit.message().filter(|_| submit.takes_answer() || !entries.is_empty()).map(|message| {
        let source = ToolSource::Submit { message: message.into(), takes_answer: submit.takes_answer() };
        (SUBMIT.into(), ToolSpec { source, description: None, when: None, watch: Vec::new(), deny: Vec::new() })
    });
    compiled.chain(submit).collect()
}

/// The library's definition, if there is one, under whatever the eval's own entry adds.
fn compile(own: &ToolEntry, stored: Option<&LibraryTool>) -> Option<ToolSpec> {
    let entry = stored.map_or(own, |stored| &stored.entry);
    let command = |program| {
        ToolSource::Command(CommandTool {
            program,
            timeout: own.timeout.or(entry.timeout),
            user: own.user.clone().or(entry.user.clone()),
            max_output: own.max_output.or(entry.max_output),
            service: own.service.clone().or(entry.service.clone()),
        })
    };
    let source = match (entry.builtin.as_deref(), &entry.native, &entry.schema) {
        _ if entry.function.is_some() => ToolSource::Function(FunctionTool {
            function: PythonFunction { function: entry.function.clone()?, timeout: entry.timeout },
            schema: entry.schema.clone(),
            deferred: entry.deferred,
            max_output: entry.max_output,
        }),
        (Some("bash"), ..) => command(None),
        (Some(name), ..) => {
            ScorerOffer::of(entry).map_or_else(|| ToolSource::Custom(name.into()), ToolSource::RunScorer)
        }
        (_, Some(name), _) => ToolSource::Native {
            name: name.clone(),
            options: entry.options.clone().into_iter().chain(own.options.clone()).collect(),
        },
        (.., Some(schema)) => {
            let stored_script = entry.script.clone().zip(stored.and_then(|stored| stored.script.clone()));
            let source = stored_script.map(|(path, text)| Source::Stored { path, text });
            command(Some((
                schema.clone(),
                source.unwrap_or_else(|| Source::of(entry.run.as_ref(), entry.script.as_ref())),
            )))
        }
        _ => return None,
    };
    let patterns = |of: fn(&ToolEntry) -> &Vec<String>| {
        stored.iter().flat_map(|stored| of(&stored.entry)).chain(of(own)).cloned().collect()
    };
    Some(ToolSpec {
        source,
        description: own.description.clone().or(entry.description.clone()),
        when: own.when.clone().or(entry.when.clone()),
        watch: patterns(|entry| &entry.watch),
        deny: patterns(|entry| &entry.deny),
    })
}
