//! Starts sandboxes for a test, and checks that they are gone afterwards.

use std::path::PathBuf;
use std::time::Duration;

use evalq_core::plan::{BuildOptions, SandboxSpec, Size};
use evalq_core::policy::Policy;
use evalq_core::runtime::{KubernetesSettings, RuntimeSettings, SandboxRuntime};
use evalq_core::trial::RunId;
use evalq_sandbox::{Captured, Command, Exit, Output, Program, Sandbox, SandboxError, Sandboxes};
use rustix::process::geteuid;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::kubernetes;

pub const MIB: u64 = 1 << 20;

pub struct Lab {
    pub sandboxes: Sandboxes,
    pub run: RunId,
    pub image: Option<String>,
    pub settings: RuntimeSettings,
}

pub fn test_image() -> String {
    std::env::var("EVALQ_TEST_IMAGE").unwrap_or_else(|_| "evalq-test:latest".into())
}

impl Lab {
    pub fn on(settings: RuntimeSettings) -> Self {
        // No test pulls from a registry that it did not start.
        let policy = Policy { registries: Some(Vec::new()), ..Policy::default() }.for_embedded();
        let sandboxes = Sandboxes::new("tests", policy, settings.clone());
        Self { sandboxes, run: RunId::random(), image: Some(test_image()), settings }
    }

    pub fn bubblewrap() -> Self {
        Self { image: None, ..Self::docker() }
    }

    pub fn docker() -> Self {
        Self::on(RuntimeSettings { runtime: SandboxRuntime::Docker, ..Default::default() })
    }

    /// Its cache is kept between test runs, as Docker's is.
    pub fn native() -> Self {
        Self::native_in(std::env::temp_dir().join(format!("evalq-tests-{}", geteuid().as_raw())), None)
    }

    pub fn native_in(folder: PathBuf, image_cache: Option<Size>) -> Self {
        Self::on(RuntimeSettings {
            runtime: SandboxRuntime::Native,
            folder: Some(folder),
            image_cache,
            ..Default::default()
        })
    }

    /// Its pods ask for little, so that one small node holds those of several tests.
    pub fn kubernetes() -> Self {
        Self::kubernetes_with(KubernetesSettings { cpu_request: 0.01, ..Default::default() })
    }

    pub fn kubernetes_with(kubernetes: KubernetesSettings) -> Self {
        kubernetes::node_address();
        Self::on(RuntimeSettings { runtime: SandboxRuntime::Kubernetes, kubernetes, ..Default::default() })
    }

    pub fn is_kubernetes(&self) -> bool {
        self.settings.runtime == SandboxRuntime::Kubernetes
    }

    /// Another worker on the same backend.
    pub fn with_policy(&self, policy: Policy) -> Self {
        let (sandboxes, settings) = (Sandboxes::new("tests", policy, self.settings.clone()), self.settings.clone());
        Self { sandboxes, run: RunId::random(), image: self.image.clone(), settings }
    }

    pub async fn test(self, test: impl AsyncFnOnce(&Self)) {
        tokio::time::timeout(Duration::from_secs(600), test(&self)).await.expect("the test hangs");
        self.sandboxes.drain().await;
        if self.image.is_some() {
            assert_eq!([self.containers().await, self.networks().await, self.volumes().await].concat(), [""; 0]);
        }
    }

    pub async fn try_start(&self, spec: Value) -> Result<Sandbox, SandboxError> {
        let mut spec: SandboxSpec = serde_json::from_value(spec).unwrap();
        spec.image = spec.image.or(self.image.clone());
        self.sandboxes.start(&self.run, &spec).await
    }

    pub async fn start_with(&self, spec: Value) -> Sandbox {
        self.try_start(spec).await.unwrap()
    }

    pub async fn start(&self) -> Sandbox {
        self.start_with(json!({})).await
    }

    /// Builds on the test image. The result is cached between test runs, as any build is.
    pub async fn build(&self, steps: &str) -> Result<String, SandboxError> {
        self.build_from(&[("Dockerfile", &format!("FROM {}\n{steps}\n", test_image()))], &BuildOptions::default()).await
    }

    pub async fn build_from(&self, files: &[(&str, &str)], options: &BuildOptions) -> Result<String, SandboxError> {
        use sha2::Digest;
        if self.is_kubernetes() {
            let image = Box::pin(Self::docker().build_from(files, options)).await?;
            kubernetes::copy_to_node(&image).await;
            return Ok(image);
        }
        let context = tar_of(|builder| files.iter().for_each(|(path, text)| add_file(builder, path, 0o644, text)));
        let hash = sha2::Sha256::digest(format!("{} {files:?}", self.sandboxes.pin(&test_image()).await?));
        self.sandboxes.build(&hex::encode(hash), context.path(), options, None).await
    }

    pub async fn containers(&self) -> Vec<String> {
        if self.is_kubernetes() {
            return kubernetes::pods(self).await.iter().map(|pod| kubernetes::name(pod).into()).collect();
        }
        if self.settings.runtime != SandboxRuntime::Native {
            return self.listed(&["ps", "-aq"]).await;
        }
        let folders = self.native_folders("work").into_iter().map(|folder| folder.display().to_string());
        folders.filter(|folder| folder.contains(&self.run.0)).collect()
    }

    pub fn native_folders(&self, part: &str) -> Vec<PathBuf> {
        let own = self.settings.folder.as_ref().unwrap().join(format!("native-{}", geteuid().as_raw()));
        std::fs::read_dir(own.join(part)).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
    }

    pub async fn networks(&self) -> Vec<String> {
        self.listed(&["network", "ls", "-q"]).await
    }

    pub async fn volumes(&self) -> Vec<String> {
        self.listed(&["volume", "ls", "-q"]).await
    }

    async fn listed(&self, command: &[&str]) -> Vec<String> {
        let filter = format!("--filter=label=evalq.run={}", self.run);
        docker(&[command, &[&filter]].concat()).await.lines().map(String::from).collect()
    }
}

pub async fn docker(arguments: &[&str]) -> String {
    let output = tokio::process::Command::new("docker").args(arguments).output().await.unwrap();
    assert!(output.status.success(), "docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn shell(text: &str) -> Command {
    Command { max_output: 1 << 20, ..Command::new(Program::Shell(text.into())) }
}

pub fn text(captured: &Captured) -> String {
    String::from_utf8_lossy(&[&captured.head[..], &captured.tail].concat()).into()
}

pub fn succeeded(output: Output) -> String {
    assert_eq!(output.exit, Exit::Code(0), "{}{}", text(&output.stdout), text(&output.stderr));
    text(&output.stdout)
}

/// The stdout of a command that has to succeed at every step.
pub async fn sh(sandbox: &Sandbox, commands: &str) -> String {
    succeeded(sandbox.exec(shell(&format!("set -e\n{commands}"))).await.unwrap())
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn until_exists(sandbox: &Sandbox, path: &str) {
    until(async || sandbox.read(None, path, 0).await.unwrap().is_some()).await;
}

pub async fn until_quiet(sandbox: &Sandbox) {
    until(async || !sandbox.has_background().await.unwrap()).await;
}

pub fn tar_of(fill: impl FnOnce(&mut tar::Builder<NamedTempFile>)) -> NamedTempFile {
    let mut builder = tar::Builder::new(NamedTempFile::new().unwrap());
    fill(&mut builder);
    builder.into_inner().unwrap()
}

pub fn add_file(builder: &mut tar::Builder<NamedTempFile>, path: &str, mode: u32, content: &str) {
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    header.set_mode(mode);
    builder.append_data(&mut header, path, content.as_bytes()).unwrap();
}
