//! Tools and scorers written in Rust, for a binary of your own.

use std::sync::Arc;

use evalq_shared::lane;
use evalq_shared::spec::Extensions;
use indexmap::IndexMap;

use crate::scorers::Scorer;
use crate::tools::DeferredTool;

/// What a binary adds to evalq. A trial goes only to a worker whose registry has all that its eval names.
#[derive(Clone, Default)]
pub struct Registry {
    pub(crate) tools: IndexMap<String, Arc<dyn DeferredTool>>,
    pub(crate) scorers: IndexMap<String, Arc<dyn Scorer>>,
}

impl Registry {
    /// Lets an eval say `builtin: NAME`.
    #[must_use]
    pub fn tool(mut self, name: &str, tool: impl DeferredTool + 'static) -> Self {
        self.tools.insert(name.into(), Arc::new(tool));
        self
    }

    /// Lets an eval say `{type: custom, name: NAME}`.
    #[must_use]
    pub fn scorer(mut self, name: &str, scorer: impl Scorer + 'static) -> Self {
        self.scorers.insert(name.into(), Arc::new(scorer));
        self
    }

    /// The names, for validation.
    pub fn extensions(&self) -> Extensions {
        Extensions { tools: self.tools.keys().cloned().collect(), scorers: self.scorers.keys().cloned().collect() }
    }

    pub(crate) fn means(&self) -> impl Iterator<Item = String> {
        self.tools.keys().map(|name| lane::tool(name)).chain(self.scorers.keys().map(|name| lane::scorer(name)))
    }
}
