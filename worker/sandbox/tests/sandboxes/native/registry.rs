//! A real registry on the loopback, and images that a test puts there byte by byte.

use std::process::Stdio;

use oci_client::client::{ClientConfig, ClientProtocol, Config, ImageLayer};
use oci_client::secrets::RegistryAuth;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::lab::until;

pub struct Registry {
    pub address: String,
    _server: Child,
    _folder: TempDir,
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

impl Registry {
    pub async fn start() -> Self {
        Self::with_auth(json!({})).await
    }

    pub async fn with_auth(auth: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let storage = json!({"filesystem": {"rootdirectory": folder.path()}});
        let settings = folder.path().join("settings.yml");
        std::fs::write(
            &settings,
            json!({"version": 0.1, "storage": storage, "auth": auth, "http": {"addr": address}}).to_string(),
        )
        .unwrap();
        let mut server = Command::new("docker-registry");
        server.arg("serve").arg(settings).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let server = server.spawn().expect("the tests need Debian's docker-registry");
        until(async || std::net::TcpStream::connect(&address).is_ok()).await;
        Self { address, _server: server, _folder: folder }
    }

    /// Each layer is the digest that the image claims for its tar, and its blob. Gives the image's name.
    pub async fn push(&self, repository: &str, layers: Vec<(String, Vec<u8>)>) -> String {
        evalq_core::tls::install_tls_provider();
        let (digests, blobs): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
        let config = json!({"os": "linux", "config": {"Env": ["FROM=registry"]}, "rootfs": {"type": "layers", "diff_ids": digests}});
        let layers = Vec::from_iter(blobs.into_iter().map(|blob| ImageLayer::oci_v1(blob, None)));
        let settings = ClientConfig { protocol: ClientProtocol::Http, use_monolithic_push: true, ..Default::default() };
        let (name, config) = (format!("{}/{repository}", self.address), Config::oci_v1(config.to_string(), None));
        let (client, reference) = (oci_client::Client::new(settings), name.parse().unwrap());
        client.push(&reference, &layers, config, &RegistryAuth::Anonymous, None).await.unwrap();
        name
    }
}
