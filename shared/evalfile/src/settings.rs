//! How one installation is set up: `evalq.toml`, then `EVALQ_*` variables. Flags come on top, in the commands.

use std::io::ErrorKind;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use config::{Config, Environment, File, FileFormat};
use evalq_core::diagnostics::{Diagnostic, nearest};
use evalq_core::plan::Size;
use evalq_core::policy::Policy;
use evalq_core::providers::{Price, ProviderSettings};
use evalq_core::runtime::{KubernetesSettings, RuntimeSettings, SYSTEM_CACHE, SandboxRuntime};
use indexmap::IndexMap;
use serde::Deserialize;
use smart_default::SmartDefault;

use crate::spec::Source;

/// Read from the current folder, unless `EVALQ_CONFIG` names another file.
pub const FILE_NAME: &str = "evalq.toml";
/// In `data_dir`.
pub const DATABASE_FILE: &str = "evalq.db";

/// The settings that a variable can give, as `EVALQ_` and the name in capitals.
pub const VARIABLES: [&str; 19] = [
    "server",
    "token",
    "read_token",
    "data_dir",
    "database_url",
    "amqp_url",
    "redis_url",
    "blob_url",
    "listen",
    "client_timeout",
    "metrics_listen",
    "concurrency",
    "sandboxes",
    "sandbox_runtime",
    "sandbox_dir",
    "image_cache",
    "memory",
    "grace",
    "keep_files_days",
];

/// Not `Debug`, since it holds tokens and passwords.
#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where these were read, if there was a file.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// A coordinator's URL. Without one, commands use the embedded engine.
    pub server: Option<String>,
    pub token: Option<String>,
    /// A second token that a coordinator accepts, for reading only.
    pub read_token: Option<String>,
    #[default(".evalq".into())]
    pub data_dir: PathBuf,
    pub database_url: Option<String>,
    pub amqp_url: Option<String>,
    pub redis_url: Option<String>,
    /// An object store for files, in place of the database or the data folder.
    pub blob_url: Option<String>,
    #[default("127.0.0.1:7700")]
    pub listen: String,
    /// Seconds for which a server waits on a client that has stalled.
    pub client_timeout: Option<NonZeroU16>,
    /// Where a worker serves `/healthz` and `/metrics`.
    pub metrics_listen: Option<String>,
    pub concurrency: Option<NonZeroUsize>,
    pub sandboxes: Option<NonZeroUsize>,
    pub sandbox_runtime: SandboxRuntime,
    /// Where the native runtime keeps images and running sandboxes.
    pub sandbox_dir: Option<PathBuf>,
    pub image_cache: Option<Size>,
    pub memory: Option<Size>,
    /// The seconds for which a worker that is told to stop waits for its current turns.
    #[default(4)]
    pub grace: u32,
    /// How long after a run ends its trials' files are kept for `rescore`.
    #[default(30)]
    pub keep_files_days: u32,
    pub providers: IndexMap<String, ProviderSettings>,
    /// By `provider/model`.
    pub prices: IndexMap<String, Price>,
    pub kubernetes: KubernetesSettings,
    pub policy: Policy,
}

impl Settings {
    pub fn load() -> Result<Self, Diagnostic> {
        let path = path();
        let text = match std::fs::read(&path) {
            Ok(bytes) => Some(checked(&path.display().to_string(), &bytes)?),
            Err(error) if error.kind() == ErrorKind::NotFound && named_path().is_none() => None,
            Err(error) => {
                return Err(Diagnostic::in_file(path.display(), format!("cannot read the settings: {error}")));
            }
        };
        // Only the known names are read: other `EVALQ_` variables belong to sandboxes, or to Kubernetes.
        let names = VARIABLES.iter().map(|name| format!("EVALQ_{}", name.to_uppercase()));
        let variables = names.filter_map(|name| Some((name.clone(), std::env::var(name).ok()?))).collect();
        Config::builder()
            .add_source(File::from_str(text.as_deref().unwrap_or_default(), FileFormat::Toml))
            .add_source(Environment::with_prefix("EVALQ").ignore_empty(true).source(Some(variables)))
            .build()
            .and_then(Config::try_deserialize)
            .map(|settings| Self { file: text.map(|_| path), ..settings })
            .map_err(|error| Diagnostic::new(format!("an EVALQ_ variable is wrong: {error}")))
    }

    pub fn runtime(&self) -> RuntimeSettings {
        let is_root = rustix::process::geteuid().is_root();
        let usual = if is_root { Some(SYSTEM_CACHE.into()) } else { user_folder("XDG_CACHE_HOME", ".cache") };
        RuntimeSettings {
            runtime: self.sandbox_runtime,
            folder: self.sandbox_dir.clone().or(usual),
            image_cache: self.image_cache,
            kubernetes: self.kubernetes.clone(),
        }
    }

    pub fn client_timeout(&self) -> Duration {
        Duration::from_secs(self.client_timeout.map_or(60, NonZeroU16::get).into())
    }

    pub fn keep_files(&self) -> Duration {
        Duration::from_secs(u64::from(self.keep_files_days) * 86_400)
    }
}

/// evalq's folder under the one that an XDG variable names, or else under `usual` in the user's home.
pub fn user_folder(variable: &str, usual: &str) -> Option<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(usual)))?.join("evalq"))
}

/// Where the settings are read from.
pub(crate) fn path() -> PathBuf {
    named_path().unwrap_or_else(|| FILE_NAME.into())
}

fn named_path() -> Option<PathBuf> {
    std::env::var_os("EVALQ_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The file's text, once it is known to be right. `config` names no line, and would take `false` or `0.4` for 0.
fn checked(file: &str, bytes: &[u8]) -> Result<String, Diagnostic> {
    let source = Source::decode(file, bytes)?;
    match toml::from_str::<Settings>(&source.text) {
        Ok(_) => Ok(source.text),
        // The message alone, since the line may hold a token or a password.
        Err(error) => {
            Err(source.diagnostic(error.span().unwrap_or_default().start, &[""; 0], with_advice(error.message())))
        }
    }
}

/// Where serde lists every known name and one is close to the unknown one, names only that one.
fn with_advice(message: &str) -> String {
    let advised = || {
        let (unknown, known) = message.split_once(", expected ").filter(|_| message.starts_with("unknown "))?;
        let name = nearest(unknown.split('`').nth(1)?, known.split('`').skip(1).step_by(2))?;
        Some(format!("{unknown}; did you mean `{name}`?"))
    };
    advised().unwrap_or_else(|| message.into())
}
