//! What every command starts from: the settings, and a client for a coordinator.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use evalq_backends::objects::{self, Objects};
use evalq_coordinator::Rules;
use evalq_core::policy::Policy;
use evalq_core::providers::Catalogue;
use evalq_evalfile::settings::Settings;
use evalq_worker::python::inspect::Hosts;
use evalq_worker::{CHECKPOINT_INTERVAL, Registry, WorkerOptions};
use serde::Serialize;

use crate::cli::Capacity;
use crate::client::Client;
use crate::display;
use crate::embedded::Embedded;
use crate::exit::{Failure, Outcome};

pub struct App {
    pub settings: Settings,
    pub catalogue: Catalogue,
    pub registry: Registry,
    /// The Python processes that loaded an Inspect task. An embedded run uses them again.
    pub inspect_hosts: OnceLock<Hosts>,
    pub json: bool,
}

impl App {
    pub fn load(registry: Registry, json: bool) -> Result<Self, Failure> {
        let settings = Settings::load().map_err(Failure::bad_input)?;
        let catalogue = Catalogue::new(&settings.providers).map_err(Failure::bad_input)?;
        Ok(Self { settings, catalogue, registry, json, inspect_hosts: OnceLock::new() })
    }

    pub fn has_cluster(&self) -> bool {
        self.settings.server.is_some()
    }

    pub fn require_cluster(&self, command: &str) -> Result<(), Failure> {
        let missing = || Failure::bad_input(format!("`{command}` needs a cluster: set EVALQ_SERVER"));
        self.has_cluster().then_some(()).ok_or_else(missing)
    }

    /// To the cluster if there is one, and else to the local runs.
    pub async fn client(&self) -> Result<Client, Failure> {
        match &self.settings.server {
            Some(server) => Client::remote(server, self.settings.token.as_deref()),
            None => Ok(self.embedded_if_present().await?.client()),
        }
    }

    pub async fn embedded(&self) -> Result<Embedded, Failure> {
        Embedded::open(&self.settings.data_dir, self.objects()?, self.rules(self.embedded_policy())).await
    }

    pub async fn embedded_if_present(&self) -> Result<Embedded, Failure> {
        Embedded::open_if_present(&self.settings.data_dir, self.objects()?, self.rules(self.embedded_policy())).await
    }

    /// The store that `blob_url` names, if it is set.
    pub fn objects(&self) -> Result<Option<Arc<dyn Objects>>, Failure> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let opened = self.settings.blob_url.as_deref().map(|url| objects::open(url, variables)).transpose();
        opened.map_err(|why| Failure::bad_input(format!("EVALQ_BLOB_URL: {why}")))
    }

    /// Prints `value` as JSON if that was asked for, and otherwise as text.
    pub fn print<T: Serialize>(&self, value: &T, as_text: impl FnOnce(&T) -> String) -> Outcome {
        display::print_as(self.json, value, as_text)
    }

    pub fn embedded_policy(&self) -> Policy {
        self.settings.policy.clone().for_embedded()
    }

    pub fn rules(&self, policy: Policy) -> Rules {
        Rules {
            catalogue: self.catalogue.clone(),
            prices: self.settings.prices.clone(),
            policy,
            extensions: self.registry.extensions(),
            keep_files: self.settings.keep_files(),
        }
    }

    pub fn worker_options(&self, capacity: Capacity, policy: Policy) -> WorkerOptions {
        WorkerOptions {
            concurrency: capacity.concurrency.or(self.settings.concurrency),
            sandboxes: capacity.sandboxes.or(self.settings.sandboxes),
            memory: capacity.memory.or(self.settings.memory),
            grace: Duration::from_secs(capacity.grace.unwrap_or(self.settings.grace).into()),
            catalogue: self.catalogue.clone(),
            policy,
            runtime: self.settings.runtime(),
            registry: self.registry.clone(),
            inspect_hosts: self.inspect_hosts.get().cloned(),
            checkpoint_interval: CHECKPOINT_INTERVAL,
        }
    }
}
