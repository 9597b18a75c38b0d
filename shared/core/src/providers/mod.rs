//! Where models are served: the operator's settings merged over the well-known providers.

mod headers;
mod price;

use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use http::header::HeaderMap;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use url::Url;

pub use self::headers::Headers;
pub use self::price::Price;
use crate::diagnostics::nearest;

/// The provider that replays turns recorded in the dataset. It is not a model.
pub const REPLAY: &str = "replay";

/// A model may think for minutes before its first byte.
const DEFAULT_READ_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_MAX_OUTAGE: Duration = Duration::from_secs(600);

/// The longest replies that Anthropic's and DeepSeek's models allow, in tokens.
const ANTHROPIC_MAX_TOKENS: u64 = 128_000;
const DEEPSEEK_MAX_TOKENS: u64 = 393_216;

/// Why an eval's `generate` cannot set this key, if it cannot.
pub fn reserved_key(name: &str) -> Option<&'static str> {
    match name {
        "model" | "messages" | "input" | "tools" | "stream" => Some("evalq sets this part of each request itself"),
        "system" => Some("a system prompt goes in the eval's own `system`"),
        "background" => Some("evalq waits for each reply, and does not poll for it"),
        "api_key" | "base_url" | "headers" => {
            Some("a provider's address, key and headers belong in evalq.toml, never in an eval")
        }
        _ => None,
    }
}

/// Splits `provider/model` at the first slash.
pub fn split_model(model: &str) -> Option<(&str, &str)> {
    model.split_once('/').filter(|(provider, name)| !provider.is_empty() && !name.is_empty())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Api {
    #[serde(rename = "openai-chat")]
    OpenAiChat,
    #[serde(rename = "openai-responses")]
    OpenAiResponses,
    #[serde(rename = "anthropic")]
    Anthropic,
    #[serde(rename = "replay", skip_deserializing)]
    Replay,
}

/// One `[providers.NAME]` table. A well-known name needs none of it; any other needs `base_url`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProviderSettings {
    pub api: Option<Api>,
    pub base_url: Option<String>,
    /// The variable that holds the key. Empty means that no key is sent.
    pub api_key_env: Option<String>,
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
    /// What an `openai-chat` server calls `max_tokens`.
    pub max_tokens_field: Option<String>,
    pub stream: Option<bool>,
    /// Seconds of silence after which a request has failed.
    pub read_timeout: Option<NonZeroU64>,
    /// Seconds for which an outage is waited out.
    pub max_outage: Option<NonZeroU64>,
    /// Sent with every request, in place of any of evalq's own with the same name.
    pub headers: Headers,
}

/// Name, API, address, and the stem of the variables `<STEM>_API_KEY` and `<STEM>_BASE_URL`.
const WELL_KNOWN: [(&str, Api, &str, &str); 13] = [
    ("openai", Api::OpenAiResponses, "https://api.openai.com/v1", "OPENAI"),
    ("openai-chat", Api::OpenAiChat, "https://api.openai.com/v1", "OPENAI"),
    ("anthropic", Api::Anthropic, "https://api.anthropic.com/v1", "ANTHROPIC"),
    ("gemini", Api::OpenAiChat, "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI"),
    ("google", Api::OpenAiChat, "https://generativelanguage.googleapis.com/v1beta/openai", "GOOGLE"),
    ("openrouter", Api::OpenAiChat, "https://openrouter.ai/api/v1", "OPENROUTER"),
    ("together", Api::OpenAiChat, "https://api.together.xyz/v1", "TOGETHER"),
    ("groq", Api::OpenAiChat, "https://api.groq.com/openai/v1", "GROQ"),
    ("deepseek", Api::OpenAiChat, "https://api.deepseek.com/v1", "DEEPSEEK"),
    ("vllm", Api::OpenAiChat, "http://127.0.0.1:8000/v1", "VLLM"),
    ("ollama", Api::OpenAiChat, "http://127.0.0.1:11434/v1", "OLLAMA"),
    ("llamacpp", Api::OpenAiChat, "http://127.0.0.1:8080/v1", "LLAMACPP"),
    ("llama.cpp", Api::OpenAiChat, "http://127.0.0.1:8080/v1", "LLAMACPP"),
];

/// An API key. `Debug` does not show it.
#[derive(Clone)]
pub struct Key(String);

impl Key {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Key(..)")
    }
}

/// A provider's server, with every default filled in.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub api: Api,
    pub base_url: Url,
    /// `Ok(None)` where none is needed. The error names the variable to set.
    pub key: Result<Option<Key>, String>,
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
    pub max_tokens_field: String,
    pub stream: bool,
    pub read_timeout: Duration,
    pub max_outage: Duration,
    pub headers: HeaderMap,
    /// The limit to send when the eval sets none, where the API requires one or its own default is low.
    pub default_max_tokens: Option<u64>,
    pub vendor: Option<Vendor>,
}

/// The servers that need requests or checks of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    OpenAi,
    DeepSeek,
    OpenRouter,
    Ollama,
}

impl Vendor {
    fn of(name: &str, url: &Url) -> Option<Self> {
        let is_at = |domain| url.host_str().is_some_and(|host| format!(".{host}").ends_with(domain));
        // Not by name for OpenAI, since `openai` at another address is a compatible server.
        [
            (Self::OpenAi, is_at(".openai.com")),
            (Self::DeepSeek, name == "deepseek" || is_at(".deepseek.com")),
            (Self::OpenRouter, name == "openrouter" || is_at(".openrouter.ai")),
            (Self::Ollama, name == "ollama" || url.port() == Some(11434)),
        ]
        .into_iter()
        .find_map(|(vendor, is)| is.then_some(vendor))
    }
}

/// Whether other text would not hold a secret by chance, as it might a local server's `EMPTY` or a team's name.
pub fn is_distinctive(secret: &str) -> bool {
    let is_word = secret.len() < 16 && secret.bytes().all(|byte| byte.is_ascii_alphabetic());
    secret.len() >= 8 && !is_word
}

impl Endpoint {
    /// What must be removed from anything that the server sends back.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        self.key.iter().flatten().map(Key::reveal).chain(headers::secrets(&self.headers))
    }

    fn new(name: &str, settings: &ProviderSettings, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self, String> {
        let known = WELL_KNOWN.iter().find(|known| known.0 == name);
        let address = (settings.base_url.clone())
            .or_else(|| known.map(|(.., url, stem)| variable(&format!("{stem}_BASE_URL")).unwrap_or((*url).into())))
            .ok_or("`base_url` is missing")?;
        let base_url = Url::parse(&address)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none())
            .ok_or("its base URL must start with http:// or https://, and hold no password")?;
        let vendor = Vendor::of(name, &base_url);
        let is_openai = vendor == Some(Vendor::OpenAi);

        let api = settings.api.unwrap_or(match known {
            // `openai` at another address is a compatible server, and few of those have the Responses API.
            Some((_, Api::OpenAiResponses, ..)) if !is_openai => Api::OpenAiChat,
            Some((_, api, ..)) => *api,
            None => Api::OpenAiChat,
        });
        let key = match (settings.api_key_env.as_deref(), known) {
            (Some(""), _) | (None, None) => Ok(None),
            (Some(named), _) => read_key(name, named, true, variable),
            (None, Some((.., url, stem))) => {
                read_key(name, &format!("{stem}_API_KEY"), url.starts_with("https:"), variable)
            }
        };
        let max_tokens_field = if is_openai { "max_completion_tokens" } else { "max_tokens" };
        Ok(Self {
            api,
            base_url,
            key,
            requests_per_minute: settings.requests_per_minute,
            tokens_per_minute: settings.tokens_per_minute,
            max_tokens_field: settings.max_tokens_field.clone().unwrap_or(max_tokens_field.into()),
            stream: settings.stream.unwrap_or(true),
            read_timeout: settings.read_timeout.map_or(DEFAULT_READ_TIMEOUT, |wait| Duration::from_secs(wait.get())),
            max_outage: settings.max_outage.map_or(DEFAULT_MAX_OUTAGE, |wait| Duration::from_secs(wait.get())),
            headers: settings.headers.0.clone(),
            default_max_tokens: ((vendor == Some(Vendor::DeepSeek)).then_some(DEEPSEEK_MAX_TOKENS))
                .or((api == Api::Anthropic).then_some(ANTHROPIC_MAX_TOKENS)),
            vendor,
        })
    }
}

fn read_key(
    provider: &str,
    name: &str,
    required: bool,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<Option<Key>, String> {
    // A key pasted in place of the variable's name must not be printed as that name.
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(format!("`api_key_env` of provider `{provider}` must be the name of a variable, not the key"));
    }
    match variable(name) {
        None if required => Err(format!("provider `{provider}` needs a key: set the variable {name}")),
        Some(key) if !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(format!("the variable {name} holds a character that no key has, such as a space"))
        }
        key => Ok(key.map(Key)),
    }
}

/// Every provider that a model's name can start with.
#[derive(Clone, Debug)]
pub struct Catalogue(Arc<IndexMap<String, Result<Endpoint, String>>>);

impl Catalogue {
    /// Reads keys from this process's environment.
    pub fn new(settings: &IndexMap<String, ProviderSettings>) -> Result<Self, String> {
        Self::with_variables(settings, |name| std::env::var(name).ok())
    }

    pub fn with_variables(
        settings: &IndexMap<String, ProviderSettings>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let variable =
            |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let resolve = |name: &str, settings: &ProviderSettings| {
            Endpoint::new(name, settings, &variable).map_err(|problem| format!("providers.{name}: {problem}"))
        };
        let mut endpoints = IndexMap::new();
        for (name, settings) in settings {
            if name == REPLAY || name.is_empty() || name.contains('/') {
                return Err(format!("providers.{name}: a name has no slash, and `{REPLAY}` is built in"));
            }
            endpoints.insert(name.clone(), Ok(resolve(name, settings)?));
        }
        // A bad `<STEM>_BASE_URL`, perhaps meant for another program, stops only the runs that use that provider.
        for (name, ..) in WELL_KNOWN {
            endpoints.entry(name.to_owned()).or_insert_with(|| resolve(name, &ProviderSettings::default()));
        }
        Ok(Self(Arc::new(endpoints)))
    }

    /// The providers that have a server, which is all but `replay`.
    pub fn endpoints(&self) -> impl Iterator<Item = (&str, &Endpoint)> {
        self.0.iter().filter_map(|(name, endpoint)| Some((name.as_str(), endpoint.as_ref().ok()?)))
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).chain([REPLAY])
    }

    pub fn knows(&self, provider: &str) -> Result<(), String> {
        if self.names().any(|name| name == provider) {
            return Ok(());
        }
        let hint = match nearest(provider, self.names()) {
            Some(name) => format!("did you mean `{name}`?"),
            None => format!("known ones are {}.", self.names().collect::<Vec<_>>().join(", ")),
        };
        Err(format!("unknown provider `{provider}`: {hint} A new one needs [providers.{provider}] in evalq.toml"))
    }

    /// Whether this process can call the provider.
    pub fn has_key(&self, provider: &str) -> Result<(), String> {
        match self.0.get(provider) {
            Some(Ok(Endpoint { key: Err(problem), .. }) | Err(problem)) => Err(problem.clone()),
            _ => self.knows(provider),
        }
    }

    pub fn usable(&self) -> Vec<String> {
        self.names().filter(|name| self.has_key(name).is_ok()).map(String::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catalogue(settings: &str, variables: &[(&str, &str)]) -> Result<Catalogue, String> {
        let settings = toml::from_str(settings).map_err(|error| error.to_string())?;
        Catalogue::with_variables(&settings, |name| variables.iter().find(|set| set.0 == name).map(|set| set.1.into()))
    }

    fn endpoint(catalogue: &Catalogue, name: &str) -> Endpoint {
        catalogue.endpoints().find(|found| found.0 == name).unwrap().1.clone()
    }

    #[test]
    fn well_known_providers_need_only_their_key() {
        let catalogue = catalogue("", &[("GROQ_API_KEY", " gsk-secret\n"), ("OPENAI_API_KEY", "")]).unwrap();
        assert_eq!(catalogue.usable(), ["groq", "vllm", "ollama", "llamacpp", "llama.cpp", "replay"]);
        assert_eq!(endpoint(&catalogue, "groq").key.unwrap().unwrap().reveal(), "gsk-secret");
        assert!(catalogue.has_key("openai").unwrap_err().contains("OPENAI_API_KEY"));
        assert!(catalogue.knows("Antropic").unwrap_err().contains("did you mean `anthropic`"));
        assert!(!format!("{catalogue:?}").contains("gsk-secret"));
    }

    #[test]
    fn openai_at_another_address_is_a_compatible_server() {
        let own = endpoint(&catalogue("", &[]).unwrap(), "openai");
        assert_eq!((own.api, own.max_tokens_field.as_str()), (Api::OpenAiResponses, "max_completion_tokens"));
        let moved = endpoint(&catalogue("", &[("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")]).unwrap(), "openai");
        assert_eq!((moved.api, moved.max_tokens_field.as_str()), (Api::OpenAiChat, "max_tokens"));
    }

    #[test]
    fn a_headers_value_is_never_shown() {
        let settings = "[vllm.headers]\nX-Auth = 'Bearer hush-1234'\napi-version = '2026-01-01'";
        let catalogue = catalogue(settings, &[]).unwrap();
        assert_eq!(Vec::from_iter(endpoint(&catalogue, "vllm").secrets()), ["Bearer hush-1234", "hush-1234"]);
        assert!(!format!("{catalogue:?}").contains("hush"));
        for headers in
            ["'hush'", "['hush']", "{a = ['hush']}", "{a = \"hu\\nsh\"}", "{'a: hush' = ''}", "{content-length = '1'}"]
        {
            let error = toml::from_str::<ProviderSettings>(&format!("headers = {headers}")).unwrap_err();
            assert!(error.message().contains("header") && !error.message().contains("hu"), "{error}");
        }
    }

    #[test]
    fn bad_settings_are_refused() {
        for (settings, word) in [
            ("[mine]", "base_url"),
            ("[mine]\nbase_url = 'localhost:8000'", "http://"),
            ("[replay]\nbase_url = 'http://127.0.0.1'", "built in"),
            ("[vllm]\nrequests_per_minute = 0", "nonzero"),
            ("[vllm]\napi = 'replay'", "openai-chat"),
        ] {
            assert!(catalogue(settings, &[]).unwrap_err().contains(word), "{settings}");
        }
        let pasted = catalogue("[vllm]\napi_key_env = 'sk-secret'", &[]).unwrap().has_key("vllm").unwrap_err();
        assert!(!pasted.contains("sk-secret"));
        assert!(catalogue("", &[("VLLM_BASE_URL", "nonsense")]).unwrap().has_key("vllm").is_err());
    }
}
