//! The hosts of Inspect tasks. They run as the worker's user, with its variables less the providers' keys.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use evalq_core::plan::InspectSource;
use evalq_core::providers::{Catalogue, is_distinctive};
use evalq_evalfile::dataset::IdGlobs;
use evalq_evalfile::inspect::Description;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::sync::OnceCell;

use crate::python::{Access, Failure, Interpreter, Launch, Package, Pool, Process, Request, Unconfined};

pub(super) const MODULE: &str = "evalq._inspect.host";

/// Cheap to clone, and starts nothing until it is used. A host builds a task once, for all that share it.
#[derive(Clone)]
pub struct Hosts(pub(super) Arc<Pool>);

#[derive(Serialize)]
pub struct Question<'a> {
    pub source: &'a InspectSource,
    pub model: Option<&'a str>,
    pub ids: &'a IdGlobs,
    pub limit: Option<usize>,
    pub epochs: Option<u32>,
    /// Whether to list the packages and modules that the task imports, which takes time.
    pub lists_imports: bool,
    /// Where the samples are written.
    pub folder: &'a Path,
}

impl Hosts {
    /// The first host brings `spares` more with it, which import Inspect while it describes a task.
    pub fn new(catalogue: &Catalogue, spares: usize) -> anyhow::Result<Self> {
        let variables = without_secrets(std::env::vars_os(), catalogue);
        Self::with_launcher(Launcher { variables, spares, ready: OnceCell::new() }, catalogue)
    }

    pub fn with_launcher(launcher: impl Launch + 'static, catalogue: &Catalogue) -> anyhow::Result<Self> {
        let apis: BTreeMap<_, _> = catalogue.endpoints().map(|(name, endpoint)| (name, endpoint.api)).collect();
        Ok(Self(Arc::new(Pool::new(launcher, &json!({"apis": apis}))?)))
    }

    /// One for each task that the source names.
    pub async fn describe(&self, question: &Question<'_>) -> Result<Vec<Description>, Failure> {
        self.0.request(Request::new("describe", question), Access::None).await
    }
}

struct Launcher {
    variables: Vec<(OsString, OsString)>,
    spares: usize,
    ready: OnceCell<(Unconfined, Mutex<Vec<Process>>)>,
}

#[async_trait]
impl Launch for Launcher {
    async fn start(&self) -> anyhow::Result<Process> {
        let prepare = async || {
            let (executable, package) = (Interpreter::find().await?.executable, Package::unpack()?);
            let launch = Unconfined { executable, package, module: MODULE, variables: self.variables.clone() };
            let spares = futures::future::try_join_all((0..=self.spares).map(|_| launch.start())).await?;
            anyhow::Ok((launch, Mutex::new(spares)))
        };
        let (launch, spares) = self.ready.get_or_try_init(prepare).await?;
        let spare = spares.lock().pop();
        match spare {
            Some(process) => Ok(process),
            None => launch.start().await,
        }
    }
}

/// evalq's own variables go too, since they hold the cluster's token and its services' passwords.
fn without_secrets(
    variables: impl Iterator<Item = (OsString, OsString)>,
    catalogue: &Catalogue,
) -> Vec<(OsString, OsString)> {
    let secrets: Vec<_> = catalogue.endpoints().flat_map(|(_, endpoint)| endpoint.secrets()).collect();
    let is_secret = |value: &str| {
        let holds = |secret: &&str| is_distinctive(secret) && value.contains(secret);
        secrets.contains(&value.trim()) || secrets.iter().any(holds)
    };
    variables
        .filter(|(name, value)| !name.to_string_lossy().starts_with("EVALQ_") && !is_secret(&value.to_string_lossy()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_gets_no_key_under_any_name() {
        let key = |name: &str| (name == "ANTHROPIC_API_KEY").then(|| "sk-0123456789".to_owned());
        let catalogue = Catalogue::with_variables(&Default::default(), key).unwrap();
        let variables = [
            ("ANTHROPIC_API_KEY", "sk-0123456789\n"),
            ("HEADER", "Bearer sk-0123456789"),
            ("EVALQ_TOKEN", "t"),
            ("HF_TOKEN", "hf"),
        ];
        let kept = without_secrets(variables.into_iter().map(|(name, value)| (name.into(), value.into())), &catalogue);
        assert_eq!(kept, [("HF_TOKEN".into(), "hf".into())]);
    }

    #[test]
    fn a_key_that_is_a_word_does_not_cost_a_host_its_path() {
        let key = |name: &str| (name == "OPENAI_API_KEY").then(|| "research".to_owned());
        let catalogue = Catalogue::with_variables(&Default::default(), key).unwrap();
        let path = [("PATH".into(), "/research/bin".into())];
        assert_eq!(without_secrets(path.clone().into_iter(), &catalogue), path);
    }
}
