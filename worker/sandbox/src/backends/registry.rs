//! Pulls an image from its registry, with the login that `docker pull` would use.

use std::io::{self, Read};
use std::net::IpAddr;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::models::ImageConfig;
use evalq_core::policy::registry_of;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciEnvelope, OciErrorCode};
use oci_client::manifest::OciImageManifest;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::credentials;
use super::image::{Image, PULL_IDLE_TIMEOUT, missing, repository, short_name};
use crate::error::SandboxError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_CONFIG: u64 = 16 << 20;

/// An image in its registry.
pub struct Remote {
    name: String,
    reference: Reference,
    client: Client,
    /// What to add to an error, if the login could not be read.
    no_login: String,
    /// Each layer's blob, the lowest first.
    blobs: Vec<String>,
}

#[derive(Deserialize)]
struct ConfigFile {
    config: Option<ImageConfig>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl Remote {
    pub async fn find(name: &str) -> Result<(Self, Image), SandboxError> {
        evalq_core::tls::install_tls_provider();
        let reference: Reference = name
            .parse()
            .map_err(|error| SandboxError::Refused(format!("`{name}` is not the name of an image: {error}")))?;
        let (login, no_login) = credentials::find_login(registry_of(name)).await;
        let login = login.map_or(RegistryAuth::Anonymous, auth);
        let (client, blobs) = (client(ClientProtocol::Https)?, Vec::new());
        let mut remote = Self { name: name.into(), reference, client, no_login, blobs };
        let mut found = remote.manifest(&login).await;
        // As with Docker, only a registry on this machine may go without TLS.
        if matches!(found, Err(OciDistributionError::RequestError(_))) && is_loopback(registry_of(name)) {
            remote.client = self::client(ClientProtocol::Http)?;
            found = remote.manifest(&login).await;
        }
        let (manifest, digest, list_digest) = found.map_err(|error| remote.failure(error))?;

        let mut config = Vec::new();
        let read = remote.blob(&manifest.config.digest).await?.take(MAX_CONFIG).read_to_end(&mut config).await;
        read.map_err(|error| SandboxError::cannot(&format!("pull {name}"), error))?;
        let unreadable =
            |why: &dyn std::fmt::Display| missing(name, &format!("its configuration cannot be read: {why}"));
        let id = format!("sha256:{}", hex::encode(Sha256::digest(&config)));
        if id != manifest.config.digest {
            return Err(unreadable(&"it does not match its digest, or is over 16 MiB"));
        }
        let ConfigFile { config, rootfs } = serde_json::from_slice(&config).map_err(|error| unreadable(&error))?;
        let layers = rootfs.diff_ids.unwrap_or_default();
        if layers.len() != manifest.layers.len() {
            return Err(unreadable(&"it lists other layers than the manifest"));
        }
        remote.blobs = manifest.layers.into_iter().map(|layer| layer.digest).collect();
        let digests = vec![format!("{}@{}", short_name(repository(name)), list_digest.unwrap_or(digest))];
        Ok((remote, Image { id, config: config.unwrap_or_default(), digests, layers, bytes: None }))
    }

    /// With its digest, and that of the list which names it.
    async fn manifest(
        &self,
        login: &RegistryAuth,
    ) -> Result<(OciImageManifest, String, Option<String>), OciDistributionError> {
        // A pull hides a failure of the token server, and gives the registry's refusal instead.
        let no_token = self.client.auth(&self.reference, login, RegistryOperation::Pull).await.err();
        let found = self.client.pull_image_manifest_and_list_digest(&self.reference, login).await;
        found.map_err(|error| no_token.unwrap_or(error))
    }

    /// The archive of the layer at this index, for a thread that may block.
    pub async fn layer(&self, index: usize) -> Result<impl Read + Send + use<>, SandboxError> {
        Ok(SyncIoBridge::new(self.blob(&self.blobs[index]).await?))
    }

    /// By its digest alone: a manifest may also name any URL for it.
    async fn blob(&self, digest: &str) -> Result<impl AsyncRead + Send + Unpin + use<>, SandboxError> {
        if !digest.chars().all(|c| c.is_ascii_alphanumeric() || c == ':') {
            return Err(missing(&self.name, &format!("{digest:.100?} in its manifest is not a digest")));
        }
        let blob = self.client.pull_blob_stream(&self.reference, digest).await.map_err(|error| self.failure(error))?;
        Ok(StreamReader::new(futures::TryStreamExt::map_err(blob.stream, io::Error::other)))
    }

    fn failure(&self, error: OciDistributionError) -> SandboxError {
        let refuses = |answer: &OciEnvelope| answer.errors.iter().all(|it| it.code != OciErrorCode::Toomanyrequests);
        let is_final = match &error {
            OciDistributionError::RegistryError { envelope, .. } => refuses(envelope),
            // It has the token server's answer, and no status. Docker Hub's names a wrong password in words alone.
            OciDistributionError::AuthenticationFailure(answer) => {
                answer.contains("password") || serde_json::from_str(answer).is_ok_and(|envelope| refuses(&envelope))
            }
            OciDistributionError::ServerError { code, .. } => matches!(code, 400..=404),
            OciDistributionError::RequestError(_) | OciDistributionError::IoError(_) => false,
            _ => true,
        };
        if is_final {
            missing(&self.name, &format!("cannot be pulled{}: {:.1000}", self.no_login, error.to_string()))
        } else {
            SandboxError::cannot(&format!("pull {}, which is not on this host", self.name), error)
        }
    }
}

fn client(protocol: ClientProtocol) -> Result<Client, SandboxError> {
    let (connect_timeout, read_timeout) = (Some(CONNECT_TIMEOUT), Some(PULL_IDLE_TIMEOUT));
    Client::try_from(ClientConfig { protocol, connect_timeout, read_timeout, ..ClientConfig::default() })
        .map_err(|error| SandboxError::cannot("make a client for registries", error))
}

fn auth(DockerCredentials { username, password, identitytoken, registrytoken, .. }: DockerCredentials) -> RegistryAuth {
    match (registrytoken, identitytoken.or(password)) {
        (Some(token), _) => RegistryAuth::Bearer(token),
        (None, Some(secret)) => RegistryAuth::Basic(username.unwrap_or_default(), secret),
        (None, None) => RegistryAuth::Anonymous,
    }
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or(registry);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
