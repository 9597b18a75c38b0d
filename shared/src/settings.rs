//! How one installation is set up: `evalq.toml`, then `EVALQ_*` variables. Flags come on top, in the commands.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use config::{Config, Environment, File, FileFormat};
use indexmap::IndexMap;
use serde::Deserialize;

use crate::policy::Policy;
use crate::providers::{Price, ProviderSettings};

/// The settings that a variable can give, as `EVALQ_` and the name in capitals.
pub const VARIABLES: [&str; 12] = [
    "server",
    "token",
    "read_token",
    "data_dir",
    "database_url",
    "amqp_url",
    "redis_url",
    "listen",
    "metrics_listen",
    "concurrency",
    "sandboxes",
    "keep_files_days",
];

/// Not `Debug`, since it holds tokens and passwords.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A coordinator's URL. Without one, commands use the embedded engine.
    pub server: Option<String>,
    pub token: Option<String>,
    /// A second token that a coordinator accepts, for reading only.
    pub read_token: Option<String>,
    pub data_dir: PathBuf,
    pub database_url: Option<String>,
    pub amqp_url: Option<String>,
    pub redis_url: Option<String>,
    pub listen: String,
    /// Where a worker serves `/healthz` and `/metrics`.
    pub metrics_listen: Option<String>,
    pub concurrency: Option<NonZeroUsize>,
    pub sandboxes: Option<NonZeroUsize>,
    /// How long after a run ends its trials' files are kept for `rescore`.
    pub keep_files_days: u32,
    pub providers: IndexMap<String, ProviderSettings>,
    /// By `provider/model`.
    pub prices: IndexMap<String, Price>,
    pub policy: Policy,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            server: None,
            token: None,
            read_token: None,
            data_dir: ".evalq".into(),
            database_url: None,
            amqp_url: None,
            redis_url: None,
            listen: "127.0.0.1:7700".into(),
            metrics_listen: None,
            concurrency: None,
            sandboxes: None,
            keep_files_days: 30,
            providers: IndexMap::new(),
            prices: IndexMap::new(),
            policy: Policy::default(),
        }
    }
}

impl Settings {
    pub fn load() -> anyhow::Result<Self> {
        let named = std::env::var_os("EVALQ_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = named.clone().unwrap_or_else(|| "evalq.toml".into());
        // Only the known names are read: other `EVALQ_` variables belong to sandboxes, or to Kubernetes.
        let names = VARIABLES.iter().map(|name| format!("EVALQ_{}", name.to_uppercase()));
        let variables = names.filter_map(|name| Some((name.clone(), std::env::var(name).ok()?))).collect();
        Config::builder()
            .add_source(File::from(path.as_path()).format(FileFormat::Toml).required(named.is_some()))
            .add_source(Environment::with_prefix("EVALQ").ignore_empty(true).source(Some(variables)))
            .build()
            .and_then(Config::try_deserialize)
            .map_err(|error| anyhow::Error::msg(without_quoted_lines(&error.to_string())))
            .with_context(|| format!("bad settings in {} or an EVALQ_ variable", path.display()))
    }

    pub fn keep_files(&self) -> Duration {
        Duration::from_secs(u64::from(self.keep_files_days) * 86_400)
    }
}

/// A syntax error quotes its line after a `|`, and that line may hold a token or a password.
fn without_quoted_lines(message: &str) -> String {
    let is_quoted = |line: &&str| line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|');
    Vec::from_iter(message.lines().filter(|line| !is_quoted(line) && !line.starts_with(" in "))).join(": ")
}
