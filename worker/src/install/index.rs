//! Finds a release's wheels in a package index, by the simple API in JSON or HTML.

use std::env::consts::ARCH;
use std::sync::LazyLock;

use anyhow::Context as _;
use evalq_core::plan::{Package, package_name};
use indexmap::IndexSet;
use jiff::Timestamp;
use regex::Regex;
use reqwest::Url;
use serde::Deserialize;

use super::InstallError;
use super::download::{Client, shown};
use super::settings::Settings;

const ACCEPT: &str = "application/vnd.pypi.simple.v1+json, text/html;q=0.1";
const VERSIONS_SHOWN: usize = 5;

pub struct Index {
    pub settings: Settings,
    pub client: Client,
}

#[derive(Debug)]
pub struct Wheel {
    pub url: Url,
    pub sha256: String,
    pub uploaded: Option<Timestamp>,
    version: String,
    platforms: String,
}

/// The wheels that may be installed. There is at least one.
pub struct Release(pub Vec<Wheel>);

#[derive(Deserialize)]
struct Page {
    files: Vec<Link>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Link {
    filename: String,
    url: String,
    hashes: Hashes,
    upload_time: Option<String>,
}

#[derive(Default, Deserialize)]
struct Hashes {
    sha256: Option<String>,
}

impl Index {
    pub fn of_user() -> Result<Self, InstallError> {
        let settings = Settings::of_user()?;
        Ok(Self { client: Client::new(settings.certificates.as_deref())?, settings })
    }

    pub async fn release(&self, package: &Package) -> Result<Release, InstallError> {
        let name = package_name(&package.name);
        for index in &self.settings.indexes {
            let url = index.join(&format!("{name}/")).context("the package's name does not fit in an address")?;
            let Some((found_at, page)) = self.client.page(&url, ACCEPT).await? else { continue };
            let links = links(&page).with_context(|| format!("{} is not a package index's page", shown(&url)))?;
            let wheels = links.into_iter().filter_map(|link| Wheel::new(link, &found_at, index));
            return Release::among(wheels.collect(), package);
        }
        Err(InstallError::Refused(format!("the package index has no package `{}`", package.name)))
    }
}

fn links(page: &str) -> serde_json::Result<Vec<Link>> {
    static ANCHOR: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r#"(?i)<a\s[^>]*?\bhref\s*=\s*["']([^"']*)["'][^<]*>\s*([^<>\s]*)\s*</a"#).ok());
    if page.trim_start().starts_with('{') {
        return serde_json::from_str(page).map(|page: Page| page.files);
    }
    let anchors = ANCHOR.iter().flat_map(|anchor| anchor.captures_iter(page)).map(|found| found.extract().1);
    let link = |[href, filename]: [&str; 2]| {
        let (url, sha256) = href.split_once("#sha256=").map_or((href, None), |(url, hash)| (url, Some(hash.into())));
        Link { filename: filename.into(), url: url.replace("&amp;", "&"), hashes: Hashes { sha256 }, upload_time: None }
    };
    Ok(anchors.map(link).collect())
}

impl Wheel {
    /// `None` for any other file, and for one with no hash to check it by.
    fn new(link: Link, page: &Url, index: &Url) -> Option<Self> {
        let parts = Vec::from_iter(link.filename.strip_suffix(".whl")?.split('-'));
        let [_, version, .., _, _, platforms] = parts[..] else { return None };
        let mut url = page.join(&link.url).ok()?;
        if url.origin() == index.origin() && url.username().is_empty() {
            url.set_username(index.username()).and(url.set_password(index.password())).ok()?;
        }
        let is_hash = |hash: &String| hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        Some(Self {
            url,
            sha256: link.hashes.sha256.filter(is_hash)?.to_ascii_lowercase(),
            uploaded: link.upload_time.and_then(|time| time.parse().ok()),
            version: version.into(),
            platforms: platforms.into(),
        })
    }
}

impl Release {
    fn among(mut wheels: Vec<Wheel>, package: &Package) -> Result<Self, InstallError> {
        wheels.sort_by_key(|wheel| wheel.uploaded);
        let versions: IndexSet<_> = wheels.iter().rev().map(|wheel| wheel.version.clone()).collect();
        wheels.retain(|wheel| wheel.version.eq_ignore_ascii_case(&package.version));
        if wheels.is_empty() {
            let others = Vec::from_iter(versions.into_iter().take(VERSIONS_SHOWN)).join(", ");
            let others = if others.is_empty() { others } else { format!("; it has {others}") };
            return Err(InstallError::Refused(format!(
                "the package index has no wheel of {package} with a hash{others}"
            )));
        }
        let is_pinned = |wheel: &Wheel| package.sha256.iter().any(|pin| pin.eq_ignore_ascii_case(&wheel.sha256));
        wheels.retain(|wheel| package.sha256.is_empty() || is_pinned(wheel));
        if wheels.is_empty() {
            return Err(InstallError::Refused(format!("no wheel of {package} has a `sha256` that the recipe lists")));
        }
        Ok(Self(wheels))
    }

    /// Sandboxes run Linux, whatever the host does.
    pub fn into_wheel_for_this_machine(mut self, package: &Package) -> Result<Wheel, InstallError> {
        let position = ["manylinux", "musllinux", "linux", "any"].into_iter().find_map(|system| {
            let suits = |tag: &str| tag.starts_with(system) && (tag == "any" || tag.ends_with(ARCH));
            self.0.iter().position(|wheel| wheel.platforms.split('.').any(suits))
        });
        let none = || InstallError::Refused(format!("{package} has no wheel for Linux on {ARCH}"));
        position.map(|position| self.0.swap_remove(position)).ok_or_else(none)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn choose(page: &str, version: &str, sha256: &[String]) -> Result<Wheel, InstallError> {
        let package =
            Package { name: "a".into(), version: version.into(), sha256: sha256.into(), ..Package::default() };
        let (index, at) = ("http://me:pw@host/simple/".parse().unwrap(), "http://host/simple/a/".parse().unwrap());
        let wheels = links(page).unwrap_or_default().into_iter().filter_map(|link| Wheel::new(link, &at, &index));
        Release::among(wheels.collect(), &package)?.into_wheel_for_this_machine(&package)
    }

    #[test]
    fn both_forms_of_a_page_give_this_machines_wheel() {
        let names = [
            ("../../f/", "a-1.0.tar.gz".to_owned()),
            ("../../f/", "a-1.0-py3-none-any.whl".into()),
            ("../../f/", format!("a-1.0-py3-none-macosx_11_0_{ARCH}.whl")),
            ("/f/", format!("a-1.0-7-py3-none-manylinux2014_{ARCH}.manylinux_2_17_{ARCH}.whl")),
            ("http://other/", "a-2.0-py3-none-any.whl".into()),
        ];
        let hash = |n: usize| n.to_string().repeat(64);
        let files = names.iter().enumerate().map(|(n, (at, name))| (format!("{at}{name}"), name, hash(n)));
        let json =
            files.clone().map(|(url, name, hash)| json!({"filename": name, "url": url, "hashes": {"sha256": hash}}));
        let html =
            files.map(|(url, name, hash)| format!("<A data-x='1' href=\"{url}#sha256={hash}\" y=\">=3\">{name}</a>"));
        for page in [json!({"files": Vec::from_iter(json)}).to_string(), html.collect()] {
            let own = choose(&page, "1.0", &[]).unwrap();
            assert_eq!((own.sha256, own.url.password()), (hash(3), Some("pw")));
            assert_eq!(choose(&page, "1.0", &[hash(1)]).unwrap().sha256, hash(1));
            assert_eq!(choose(&page, "2.0", &[]).unwrap().url.password(), None);
            assert!(choose(&page, "1.0", &[hash(2)]).unwrap_err().to_string().contains("no wheel for Linux"));
            assert!(choose(&page, "1.0", &[hash(9)]).unwrap_err().to_string().contains("the recipe lists"));
            assert!(choose(&page, "3", &[]).unwrap_err().to_string().ends_with("it has 2.0, 1.0"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_link_gives_a_wheel_without_a_whole_hash(url in "\\PC{0,12}", hash in "[0-9a-f]{62,64}[ a\n]?") {
            let page = format!("<a href=\"{url}#sha256={hash}\">a-1-py3-none-any.whl</a>");
            if let Ok(wheel) = choose(&page, "1", &[]) {
                prop_assert_eq!(hex::decode(wheel.sha256).map(|bytes| bytes.len()), Ok(32));
            }
        }
    }
}
