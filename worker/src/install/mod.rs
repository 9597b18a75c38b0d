//! Installs named agents into the user's cache folder, once for each host. None of a package's code runs on the host.

mod archive;
mod cache;
mod download;
mod index;
mod python;
mod settings;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use evalq_core::blocking::blocking;
use evalq_core::plan::{Package, Programs};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use self::cache::Cache;
pub(crate) use self::cache::make_readable;
use self::index::Index;

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    /// Another attempt cannot help.
    #[error("{0}")]
    Refused(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

impl From<io::Error> for InstallError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.into())
    }
}

type Installation = Shared<BoxFuture<'static, Result<Programs, Arc<InstallError>>>>;

#[derive(Default)]
pub struct Installer {
    /// The trials that wait for one share its result, so that they do not fail one after another.
    in_progress: Mutex<HashMap<Package, Installation>>,
}

impl Installer {
    pub async fn install(&self, package: &Package) -> Result<Programs, Arc<InstallError>> {
        let start = || {
            let package = package.clone();
            async move { install(&package).await.map_err(Arc::new) }.boxed().shared()
        };
        let installation = self.in_progress.lock().entry(package.clone()).or_insert_with(start).clone();
        let installed = installation.await;
        self.in_progress.lock().retain(|_, other| other.peek().is_none());
        installed
    }
}

pub fn is_installed(package: &Package) -> bool {
    Cache::of_user().is_ok_and(|cache| cache.get(&entry_name(package)).is_some())
}

async fn install(package: &Package) -> Result<Programs, InstallError> {
    let cache = &Cache::of_user()?;
    if !package.python {
        return unpacked(cache, package).await;
    }
    let fill = |folder: PathBuf| async move {
        python::install(package, &unpacked(cache, &python::uv()).await?, &folder).await
    };
    cache.get_or_fill(&entry_name(package), fill).await
}

async fn unpacked(cache: &Cache, package: &Package) -> Result<Programs, InstallError> {
    cache.get_or_fill(&entry_name(package), |folder| unpack(package, folder)).await
}

async fn unpack(package: &Package, folder: PathBuf) -> Result<String, InstallError> {
    let index = Index::of_user()?;
    let wheel = index.release(package).await?.into_wheel_for_this_machine(package)?;
    let file = index.client.file(&wheel.url, &wheel.sha256, &folder).await?;
    blocking(move || archive::unpack_wheel(file, &folder)).await?;
    Ok(wheel.sha256)
}

/// It leaves out the index, so that a change of mirror costs no download.
fn entry_name(package: &Package) -> String {
    let Package { name, version, sha256, python, without } = package;
    let python = if *python { python::LOCK } else { "" };
    let variant = digest(&[std::env::consts::ARCH, &sha256.join(" "), &without.join(" "), python].join("\n"));
    format!("{name}-{version}-{}", &variant[..12])
}

fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}
