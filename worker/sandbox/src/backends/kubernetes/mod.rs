//! Sandboxes as pods: a container for each guest, and one that carries their channels.

mod api;
mod exec;
mod guest_files;
mod images;
mod lease;
mod manifest;
mod plans;
mod pod;
mod status;
mod volumes;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::plan::{BuildOptions, SandboxSpec};
use evalq_core::policy::Policy;
use evalq_core::runtime::KubernetesSettings;
use evalq_core::trial::RunId;
use futures::future::try_join_all;
use kube::core::params::ListParams;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use self::api::{Api, Kind};
use self::guest_files::GuestFiles;
use self::images::{Images, Reference};
use self::lease::Leases;
use self::manifest::{ARCHITECTURE, Manifest, NAME_LABEL, RELAY, SANDBOX};
use self::plans::Container;
use self::volumes::Volumes;
use super::container::Connection;
use super::teardown::{Teardown, TeardownQueue};
use super::{Backend, ImageBackend, Started};
use crate::error::SandboxError;
use crate::guest::Guest;
use crate::resources::host::Resources;

const WAIT_REPORT_PERIOD: Duration = Duration::from_secs(60);

pub struct Kubernetes {
    deployment: String,
    policy: Policy,
    settings: KubernetesSettings,
    api: OnceCell<Api>,
    images: Images,
    guest_files: GuestFiles,
    leases: Leases,
    /// Removes the pods that were started to look into an image.
    probes: TeardownQueue,
    admits_services: OnceCell<()>,
    wait_reported: Mutex<Option<Instant>>,
}

impl Kubernetes {
    pub fn new(deployment: &str, policy: Policy, settings: KubernetesSettings) -> Self {
        Self {
            deployment: deployment.into(),
            policy,
            settings,
            api: OnceCell::new(),
            images: Images::default(),
            guest_files: GuestFiles::default(),
            leases: Leases::default(),
            probes: TeardownQueue::new(),
            admits_services: OnceCell::new(),
            wait_reported: Mutex::default(),
        }
    }

    async fn api(&self) -> Result<&Api, SandboxError> {
        self.api.get_or_try_init(|| Api::connect(self.settings.namespace.as_deref())).await
    }

    fn deployment_label(&self) -> (&str, &str) {
        ("evalq.deployment", &self.deployment)
    }

    fn manifest(&self, containers: &[Container], run: &str) -> (Manifest, Volumes) {
        let (main, labels) = (&containers[0], [self.deployment_label(), ("evalq.run", run)]);
        let manifest = Manifest::new(&self.settings, &labels, &main.image.pinned);
        let (mut manifest, mut volumes) =
            (manifest.for_sandbox(main.plan.hostname(main.connection)), Volumes::default());
        for container in containers {
            let mounts = volumes.add(&mut manifest, &container.plan, &container.image.pinned);
            manifest.add_guest(container, &self.settings, mounts);
        }
        (manifest, volumes)
    }

    /// Has the API server judge a pod without making it. That tries the role, the operator's settings and admission.
    async fn try_pod(&self, connection: Connection) -> Result<(), SandboxError> {
        let image = Reference { name: "unused".into(), may_pull: false };
        let mut manifest = Manifest::new(&self.settings, &[], &image);
        manifest.add_init_guest("unused", &image, connection, Vec::new());
        manifest.0["metadata"]["generateName"] = "evalq-".into();
        match self.api().await?.create(Kind::Pod, &manifest.0, true).await {
            Err(error) if !pod::is_full(&error) => Err(pod::refusal(error)),
            _ => Ok(()),
        }
    }

    fn report_wait(&self, why: &str) {
        let mut reported = self.wait_reported.lock();
        if reported.is_none_or(|at| at.elapsed() > WAIT_REPORT_PERIOD) {
            tracing::warn!("a sandbox is waiting for room on an {ARCHITECTURE} node of Kubernetes: {why}");
            *reported = Some(Instant::now());
        }
    }
}

#[async_trait]
impl Backend for Kubernetes {
    /// The scheduler shares out the nodes, so the worker holds nothing back.
    async fn resources(&self) -> Result<Resources, SandboxError> {
        Ok(Resources { cores: f64::INFINITY, memory: u64::MAX, is_local: false })
    }

    async fn start(
        self: Arc<Self>,
        run: &RunId,
        spec: &SandboxSpec,
        mut teardown: Teardown,
    ) -> Result<Started, SandboxError> {
        let (containers, warnings) = self.plan(spec).await?;
        let (manifest, volumes) = self.manifest(&containers, &run.0);
        let all = Vec::from_iter(containers.iter().map(|it| it.name.as_str()).chain([RELAY]));
        let first = volumes.fillers.first().map_or(all.clone(), |filler| vec![&filler.container]);
        let (pod, _) = self.launch(manifest.0, &first, &mut teardown).await.map_err(status::after_pinning)?;
        let until_running = async |names: &[&str]| {
            self.wait(&pod, names, None).await.map_err(status::after_pinning)?.ok_or_else(status::lost)
        };
        if !volumes.fillers.is_empty() {
            for filler in volumes.fillers {
                until_running(&[&filler.container]).await?;
                filler.fill(&pod).await?;
            }
            until_running(&all).await?;
        }
        let starts = containers.into_iter().map(async |it| {
            let guest = Guest::start(pod.connect(RELAY, &it.name).await?, it.setup(), it.plan.cores).await?;
            Ok::<_, SandboxError>((it.plan, guest))
        });
        Started::of(try_join_all(starts).await?, warnings, teardown)
    }
}

#[async_trait]
impl ImageBackend for Kubernetes {
    async fn check(&self) -> Result<String, SandboxError> {
        let api = self.api().await?;
        self.guest_files.ensure(api).await?;
        lease::create_job(api, "evalq-lease", true).await?;
        self.try_pod(Connection::None).await?;
        Ok(format!("Kubernetes, in the namespace {}", api.namespace))
    }

    async fn check_spec(&self, spec: &SandboxSpec) -> Result<(), SandboxError> {
        if spec.has_build() {
            return Err(no_builds());
        }
        let mut images = spec.services.values().map(|service| &service.image).chain([&spec.image]);
        let is_rendered = images.all(|image| image.as_ref().is_some_and(|name| !name.contains('{')));
        if is_rendered {
            self.plan(spec).await?;
        }
        if !spec.services.is_empty() {
            self.admits_services
                .get_or_try_init(|| self.try_pod(Connection::Neighbours(Ipv4Addr::UNSPECIFIED)))
                .await?;
        }
        Ok(())
    }

    async fn pin(&self, image: &str) -> Result<String, SandboxError> {
        Ok(self.image(image, true).await?.pinned.name.clone())
    }

    async fn build(&self, _: &str, _: &Path, _: &BuildOptions, _: Option<Duration>) -> Result<String, SandboxError> {
        Err(no_builds())
    }

    /// Only hastens what a dead worker's lease would do. A pod succeeds when all its channels have closed.
    async fn sweep(&self) -> Result<(), SandboxError> {
        let ended = ListParams::default().labels(&format!("{NAME_LABEL}={SANDBOX}")).fields("status.phase=Succeeded");
        let swept = self.api().await?.delete_all(Kind::Pod, &ended).await;
        swept.map_err(|error| SandboxError::cannot("remove the pods that have ended", error))
    }

    async fn drain(&self) {
        self.probes.drain().await;
    }
}

fn no_builds() -> SandboxError {
    SandboxError::Refused(
        "`build` does not work on Kubernetes; push the image to a registry, and name it in `image`".into(),
    )
}
