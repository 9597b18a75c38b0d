//! Downloads `hf://datasets/OWNER/NAME[@REVISION]/PATH` from the Hugging Face Hub. Only the CLI does this.

use std::io::Write;
use std::time::Duration;

use glob::{MatchOptions, Pattern};
use reqwest::header::LINK;
use reqwest::{Client, Response, StatusCode, Url};
use serde::Deserialize;
use tempfile::{NamedTempFile, TempPath};

use super::MAX_FILES;

pub(super) const SCHEME: &str = "hf://";
const SILENCE: Duration = Duration::from_secs(60);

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
        let (repository, path) = rest.split_once('/').filter(|(_, path)| !path.is_empty())?;
        let (name, revision) = match repository.split_once('@') {
            Some((name, "~parquet")) => (name, "refs/convert/parquet".into()),
            Some((name, revision)) => (name, revision.replace("%2F", "/")),
            None => (repository, "main".into()),
        };
        Some(Self { owner, name, revision, path })
    }
}

fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

impl Hub {
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Self { endpoint, token: variable("HF_TOKEN") }
    }

    /// Each file that the address matches, in order, with its own address.
    pub fn download(&self, address: &str) -> Result<Vec<(String, TempPath)>, String> {
        // A thread of its own, because the caller may or may not be inside a runtime.
        let run = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(|error| error.to_string())?.block_on(self.download_all(address))
        };
        std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|_| Err("the download crashed".into()))
    }

    async fn download_all(&self, text: &str) -> Result<Vec<(String, TempPath)>, String> {
        let address = Address::parse(text).ok_or("expected hf://datasets/OWNER/NAME/PATH, where PATH names files")?;
        crate::tls::install_tls_provider();
        let client = Client::builder().connect_timeout(SILENCE).read_timeout(SILENCE).build().map_err(describe)?;
        let paths = match is_glob(address.path) {
            true => self.list(&client, &address).await?,
            false => vec![address.path.to_owned()],
        };
        let mut files = Vec::new();
        for path in paths {
            let name = format!("{}{path}", text.strip_suffix(address.path).unwrap_or(text));
            tracing::info!("downloading {name}");
            let route = ["datasets", address.owner, address.name, "resolve", &address.revision];
            let mut response = self.get(&client, self.url(route.into_iter().chain(path.split('/')))?).await?;
            let mut file = NamedTempFile::new().map_err(|error| error.to_string())?;
            while let Some(chunk) = response.chunk().await.map_err(describe)? {
                file.write_all(&chunk).map_err(|error| error.to_string())?;
            }
            files.push((name, file.into_temp_path()));
        }
        Ok(files)
    }

    async fn list(&self, client: &Client, address: &Address<'_>) -> Result<Vec<String>, String> {
        let pattern = Pattern::new(address.path).map_err(|error| error.to_string())?;
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let route = ["api", "datasets", address.owner, address.name, "tree", &address.revision];
        let mut first = self.url(route.into_iter().chain(address.path.split('/').take_while(|part| !is_glob(part))))?;
        first.set_query(Some("recursive=true"));
        let (mut paths, mut page) = (Vec::new(), Some(first.clone()));
        while let Some(url) = page {
            if url.origin() != first.origin() {
                return Err("the list of files goes on at another host, which is not given the token".into());
            }
            let response = self.get(client, url).await?;
            page = next_page(&response);
            let entries: Vec<Entry> = response.json().await.map_err(describe)?;
            let files = entries.into_iter().filter(|entry| entry.kind == "file").map(|entry| entry.path);
            paths.extend(files.filter(|path| pattern.matches_with(path, options)));
            if paths.len() > MAX_FILES {
                return Err(format!("over {MAX_FILES} files match"));
            }
        }
        paths.sort();
        Ok(paths)
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Result<Url, String> {
        const INVALID: &str = "HF_ENDPOINT is not an http or https URL";
        let mut url = Url::parse(&self.endpoint).map_err(|_| INVALID)?;
        url.path_segments_mut().map_err(|()| INVALID)?.pop_if_empty().extend(segments);
        Ok(url)
    }

    /// The client drops the token when a redirect leaves the host.
    async fn get(&self, client: &Client, url: Url) -> Result<Response, String> {
        let request = self.token.iter().fold(client.get(url), |request, token| request.bearer_auth(token.trim()));
        let response = request.send().await.map_err(describe)?;
        let hint = match response.status() {
            status if status.is_success() => return Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "; a private or gated dataset needs HF_TOKEN",
            StatusCode::NOT_FOUND => "; check the name, the revision and the path",
            _ => "",
        };
        Err(format!("the Hub answered {}{hint}", response.status()))
    }
}

fn next_page(response: &Response) -> Option<Url> {
    let links = response.headers().get(LINK)?.to_str().ok()?;
    let next = links.split('<').find(|link| link.contains(r#"rel="next""#))?;
    response.url().join(next.split_once('>')?.0).ok()
}

/// With its causes, and without the URL, which may be signed.
fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::new(error.without_url()))
}
