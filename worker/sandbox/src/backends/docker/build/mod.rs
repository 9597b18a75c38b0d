//! Builds an image with the daemon's BuildKit. Docker's classic builder is never used, since it misreads current
//! Dockerfiles without an error.

mod buildkit;
mod context;
mod dockerfile;
mod ignore;
mod rewrite;
#[cfg(test)]
mod tests;
mod words;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::Path;

use evalq_core::plan::BuildOptions;

use self::context::Context;
use self::rewrite::{Builder, rewrite};
use super::{Docker, unreachable};
use crate::backends::image::repository;
use crate::error::SandboxError;

/// Docker 23's.
const FIRST_CURRENT_API: usize = 42;

impl Docker {
    pub(super) async fn run_build(&self, name: &str, tar: &Path, options: &BuildOptions) -> Result<(), SandboxError> {
        let client = self.client().await?;
        let architecture = client.version().await.map_err(unreachable)?.arch.unwrap_or_default();
        let builder = Builder { architecture, is_old: client.client_version().minor_version < FIRST_CURRENT_API };
        let (tar, own_options) = (tar.to_owned(), options.clone());
        let context = blocking(move || Context::read(tar, &own_options)).await?;
        let text = String::from_utf8_lossy(&context.dockerfile).into_owned();
        let rewritten = |bases: &HashMap<_, _>| {
            rewrite(&text, options, &builder, bases).map_err(|why| SandboxError::Refused(format!("Dockerfile, {why}")))
        };

        // Pulled here, where the user's credentials are. One that fails may be of a stage that is not needed.
        let (mut bases, mut missing) = (HashMap::new(), Vec::new());
        for image in rewritten(&bases)?.images {
            match self.base_image(&image).await {
                Ok(found) => drop(bases.insert(image, found.config.clone())),
                Err(error) => missing.push((image, error)),
            }
        }
        let rewritten = rewritten(&bases)?;
        let (tar, dockerfile) = blocking(move || context.pack(&rewritten)).await?;
        buildkit::build(name, tar, &dockerfile, options).await.map_err(|error| {
            let cause = missing.into_iter().find(|(image, _)| error.to_string().contains(repository(image)));
            cause.map_or(error, |(_, cause)| cause)
        })
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T, SandboxError> {
    evalq_core::blocking::blocking(work).await.map_err(|error| match error.kind() {
        ErrorKind::InvalidData => SandboxError::Refused(error.to_string()),
        _ => SandboxError::cannot("read a build context", error),
    })
}
