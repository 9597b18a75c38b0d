//! Downloads `hf://datasets/OWNER/NAME[@REVISION]/PATH` from the Hugging Face Hub. Only the CLI does this.

use std::time::Duration;

use evalq_core::diagnostics::excerpt;
use glob::{MatchOptions, Pattern};
use reqwest::Url;
use reqwest::blocking::{Client, Response};
use serde::Deserialize;
use tempfile::{NamedTempFile, TempPath};

use super::{MAX_FILES, Problem};

pub(super) const SCHEME: &str = "hf://";
/// For each step of a request, not for the whole of it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Seconds before each further try, where the Hub names no time.
const BACK_OFF: [u64; 5] = [1, 2, 4, 8, 8];
/// The Hub counts requests over five minutes.
const LONGEST_WAIT: u64 = 301;

pub(super) struct Hub {
    pub endpoint: String,
    pub token: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

struct Address<'a> {
    owner: &'a str,
    name: &'a str,
    revision: String,
    path: &'a str,
}

impl<'a> Address<'a> {
    fn parse(address: &'a str) -> Option<Self> {
        let (owner, rest) = address.strip_prefix("hf://datasets/")?.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['@', '/'])?);
        // Only these two kinds of revision may have bare slashes.
        let kind = ["@refs/convert/", "@refs/pr/"].into_iter().find(|kind| rest.starts_with(kind)).unwrap_or_default();
        let (revision, path) = rest[kind.len()..].split_once('/').filter(|(_, path)| !path.is_empty())?;
        let revision = match [kind, revision].concat().strip_prefix('@') {
            None => "main".into(),
            Some("~parquet") => "refs/convert/parquet".into(),
            Some(revision) => revision.replace("%2F", "/"),
        };
        Some(Self { owner, name, revision, path })
    }
}

fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

enum DownloadError {
    /// With the seconds to wait if the Hub gave them.
    Transient(String, Option<u64>),
    Permanent(Problem),
}

impl Hub {
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Self { endpoint, token: variable("HF_TOKEN") }
    }

    /// Each file that the address matches, in order, with its own address.
    pub fn download(&self, text: &str) -> Result<Vec<(String, TempPath)>, Problem> {
        let address = Address::parse(text).ok_or("expected hf://datasets/OWNER/NAME/PATH, where PATH names files")?;
        evalq_core::tls::install_tls_provider();
        let client = Client::builder().timeout(REQUEST_TIMEOUT).build().map_err(describe)?;
        let paths = if is_glob(address.path) { self.list(&client, &address)? } else { vec![address.path.to_owned()] };
        let mut files = Vec::new();
        for path in paths {
            let name = format!("{}{path}", text.strip_suffix(address.path).unwrap_or(text));
            tracing::info!("downloading {name}");
            let route = ["datasets", address.owner, address.name, "resolve", &address.revision];
            let url = self.url(route.into_iter().chain(path.split('/')))?;
            let file = with_retry(|| {
                let mut file =
                    NamedTempFile::new().map_err(|error| DownloadError::Permanent(error.to_string().into()))?;
                self.get(&client, &url)?.copy_to(&mut file)?;
                Ok(file)
            })?;
            files.push((name, file.into_temp_path()));
        }
        Ok(files)
    }

    fn list(&self, client: &Client, address: &Address<'_>) -> Result<Vec<String>, Problem> {
        let pattern = Pattern::new(address.path).map_err(|error| error.to_string())?;
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let route = ["api", "datasets", address.owner, address.name, "tree", &address.revision];
        let mut first = self.url(route.into_iter().chain(address.path.split('/').take_while(|part| !is_glob(part))))?;
        first.set_query(Some("recursive=true"));
        let (mut paths, mut page) = (Vec::new(), Some(first));
        while let Some(url) = page {
            let entries: Vec<Entry>;
            (page, entries) = with_retry(|| {
                let response = self.get(client, &url)?;
                Ok((next_page(&response), response.json()?))
            })?;
            let files = entries.into_iter().filter(|entry| entry.kind == "file").map(|entry| entry.path);
            paths.extend(files.filter(|path| pattern.matches_with(path, options)));
            if paths.len() > MAX_FILES {
                return Err(format!("over {MAX_FILES} files match").into());
            }
        }
        paths.sort();
        Ok(paths)
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Result<Url, &'static str> {
        const INVALID: &str = "HF_ENDPOINT is not an http or https URL";
        let mut url = Url::parse(&self.endpoint).map_err(|_| INVALID)?;
        url.path_segments_mut().map_err(|()| INVALID)?.pop_if_empty().extend(segments);
        Ok(url)
    }

    /// The token goes to the endpoint alone. The client drops it when a redirect leaves that host.
    fn get(&self, client: &Client, url: &Url) -> Result<Response, DownloadError> {
        let is_endpoint = Url::parse(&self.endpoint).is_ok_and(|endpoint| endpoint.origin() == url.origin());
        let token = self.token.iter().filter(|_| is_endpoint);
        let response =
            token.fold(client.get(url.clone()), |request, token| request.bearer_auth(token.trim())).send()?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let detail =
            header(&response, "x-error-message").map(|detail| format!(" ({})", excerpt(detail))).unwrap_or_default();
        let message = format!("the Hub answered {status}{detail}");
        let hint = match (status.as_u16(), header(&response, "x-error-code")) {
            (408 | 429 | 500 | 502..=504, _) => return Err(DownloadError::Transient(message, stated_wait(&response))),
            (_, Some("GatedRepo")) => "; accept the dataset's terms on its page, and set HF_TOKEN to that account's",
            // The Hub does not tell a stranger whether a private dataset exists.
            (401, _) => "; check the dataset's name, and set HF_TOKEN if it is private",
            (404, Some("EntryNotFound")) => "; PATH names files, as in `data/*.parquet`",
            (404, _) => "; check the name and the revision",
            _ => "",
        };
        Err(DownloadError::Permanent(if status == 404 {
            (message + hint).into()
        } else {
            Problem::service_error(message + hint)
        }))
    }
}

fn with_retry<T>(attempt: impl Fn() -> Result<T, DownloadError>) -> Result<T, Problem> {
    let mut back_off = BACK_OFF.into_iter();
    loop {
        match (attempt(), back_off.next()) {
            (Ok(done), _) => return Ok(done),
            (Err(DownloadError::Permanent(problem)), _) => return Err(problem),
            (Err(DownloadError::Transient(why, _)), None) => return Err(Problem::service_error(why)),
            (Err(DownloadError::Transient(why, stated)), Some(usual)) => {
                let seconds = stated.unwrap_or(usual).min(LONGEST_WAIT);
                tracing::warn!("{why}; trying again in {seconds} s");
                std::thread::sleep(Duration::from_secs(seconds));
            }
        }
    }
}

impl From<reqwest::Error> for DownloadError {
    fn from(error: reqwest::Error) -> Self {
        // Someone who is offline should hear so at once.
        if error.is_connect() || error.is_builder() || error.is_redirect() {
            return Self::Permanent(Problem::service_error(format!("cannot reach the Hub: {}", describe(error))));
        }
        Self::Transient(describe(error), None)
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `ratelimit: "api";r=0;t=55`, which gives the requests and the whole seconds left, or from `retry-after`.
fn stated_wait(response: &Response) -> Option<u64> {
    let field = |name| header(response, "ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix(name));
    let reset = field("t=").filter(|_| field("r=") == Some("0")).and_then(|seconds| seconds.parse::<u64>().ok());
    reset.map(|seconds| seconds.saturating_add(1)).or_else(|| header(response, "retry-after")?.parse().ok())
}

fn next_page(response: &Response) -> Option<Url> {
    let next = header(response, "link")?.split('<').find(|link| link.contains(r#"rel="next""#))?;
    response.url().join(next.split_once('>')?.0).ok()
}

/// With its causes, and without the URL, which may be signed.
fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::new(error.without_url()))
}
