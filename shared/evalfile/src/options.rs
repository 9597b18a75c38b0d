//! What the command line adds to an eval.

use evalq_core::plan::Budget;
use serde_json::{Map, Value};

use crate::dataset::IdGlobs;
use crate::spec::Extensions;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Replace the eval's model, with one run for each.
    pub models: Vec<String>,
    pub epochs: Option<u32>,
    pub ids: IdGlobs,
    /// Only so many of the samples that `ids` keeps, from the start.
    pub limit: Option<usize>,
    /// Replace values of `params`. A name given twice makes one run for each value.
    pub set: Vec<(String, String)>,
    /// Replaces the eval's agent, as `NAME` or `NAME@VERSION`.
    pub agent: Option<String>,
    /// For Harbor tasks: run their solutions, with no model.
    pub oracle: bool,
    /// For Harbor tasks: leave out those that cannot be run.
    pub skip_unsupported: bool,
    /// Only the scorers will run, so Harbor tasks need neither a model nor `oracle`.
    pub rescores: bool,
    /// Those of the run that is scored again.
    pub original_params: Map<String, Value>,
    /// A `registry.json`, in which the Harbor tasks' name is looked up.
    pub registry: Option<String>,
    /// The variables that the eval or the Harbor tasks may read.
    pub pass_env: Vec<String>,
    /// For an Inspect task: the image that its hosts run in.
    pub python_image: Option<String>,
    /// Replaces the eval's.
    pub budget: Option<Budget>,
    pub extensions: Extensions,
}
