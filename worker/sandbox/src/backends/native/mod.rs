//! The sandbox for evals with an image, with no daemon: runc, over the kernel's overlay of the image's layers.
//!
//! Dependencies run one way: `images` → `layers` → `work` → `shim`, and `probe` → `container` → `work`.

mod config;
mod container;
mod images;
mod layers;
mod probe;
mod shim;
mod volumes;
mod work;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::plan::{BuildOptions, SandboxSpec};
use evalq_core::policy::Policy;
use evalq_core::runtime::RuntimeSettings;
use evalq_core::trial::RunId;
use tokio::sync::OnceCell;

use self::container::Containers;
use self::images::Images;
pub use self::layers::TOO_LARGE;
use self::shim::Shim;
use super::container::{Connection, ContainerPlan, Member};
use super::docker::Docker;
use super::teardown::Teardown;
use super::{Backend, ImageBackend, Started};
use crate::error::SandboxError;
use crate::resources::host::{self, Resources};

const ADVICE: &str = "The native runtime needs Linux 5.11, runc (`sudo apt install runc`), `sandbox_dir` on a local \
    disk that may hold programs, and root or unprivileged user namespaces";

pub struct Native {
    policy: Policy,
    settings: RuntimeSettings,
    /// It builds images, and may have some.
    docker: Arc<Docker>,
    host: OnceCell<Host>,
}

struct Host {
    shim: Shim,
    has_cgroups: bool,
    images: Images,
}

impl Native {
    pub fn new(policy: Policy, settings: RuntimeSettings, docker: Arc<Docker>) -> Self {
        Self { policy, settings, docker, host: OnceCell::new() }
    }

    async fn host(&self) -> Result<&Host, SandboxError> {
        let find = async || {
            let shim = Shim::find(&self.settings).await?;
            let has_cgroups = probe::has_cgroups(&shim).await?;
            let images = Images::new(shim.clone(), self.settings.image_cache, self.policy.clone(), self.docker.clone());
            Ok(Host { shim, has_cgroups, images })
        };
        self.host.get_or_try_init(find).await.map_err(|error: SandboxError| error.with_advice(ADVICE))
    }

    /// What Docker would give a sandbox, and this host cannot.
    pub async fn missing_features(&self) -> Result<Vec<String>, SandboxError> {
        let Host { shim, has_cgroups, .. } = self.host().await?;
        let cgroups = "evalq may make no cgroups here, so `cpus` is not enforced, and a sandbox can pass its \
            `memory` and `processes` for a moment";
        let users = "this user has no subordinate ids, so root is a sandbox's only user, and `chown` fails there";
        let lacks = [(!has_cgroups, cgroups), (shim.has_one_user, users)];
        Ok(lacks.into_iter().filter(|(is_lacking, _)| *is_lacking).map(|(_, why)| why.into()).collect())
    }
}

#[async_trait]
impl Backend for Native {
    async fn resources(&self) -> Result<Resources, SandboxError> {
        Ok(host::resources())
    }

    async fn start(
        self: Arc<Self>,
        run: &RunId,
        spec: &SandboxSpec,
        mut teardown: Teardown,
    ) -> Result<Started, SandboxError> {
        let Host { shim, has_cgroups, images } = self.host().await?;
        let mut plans = Vec::new();
        for member in Member::all(spec)? {
            let unpacked = images.get(&member.image).await?;
            let mut plan = ContainerPlan::new(member, &unpacked.image.config, spec, &self.policy, host::resources());
            // Paths compare by their parts, so `/data/` is `/data`.
            for place in unpacked.image.config.volumes.iter().flatten().map(|place| Path::new("/").join(place)) {
                if !plan.volumes.keys().any(|own| Path::new(own) == place) {
                    plan.volumes.insert(place.to_string_lossy().into(), Default::default());
                }
            }
            let (folders, held) = (unpacked.folders(), unpacked.clone());
            // The layers are not removed from the cache until this is dropped.
            teardown.finally(async move { drop(held) });
            plans.push((plan, folders));
        }

        let mut containers = Containers::new(shim, *has_cgroups, run, &mut teardown)?;
        let mut started = Vec::new();
        for (index, (plan, layers)) in (0..).zip(plans) {
            let connection = Connection::with_own_bridge(spec, &self.policy, index);
            let guest = containers.start(&plan, layers, connection, &mut teardown).await?;
            started.push((plan, guest));
        }
        Ok(Started {
            in_worker_cgroup: !has_cgroups,
            ..Started::of(started, self.missing_features().await?, teardown)?
        })
    }
}

#[async_trait]
impl ImageBackend for Native {
    async fn check(&self) -> Result<String, SandboxError> {
        Ok([vec!["native".into()], self.missing_features().await?].concat().join("; "))
    }

    async fn pin(&self, image: &str) -> Result<String, SandboxError> {
        Ok(self.host().await?.images.get(image).await?.image.pinned_name(image))
    }

    async fn build(
        &self,
        hash: &str,
        context: &Path,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, SandboxError> {
        let why = |error| SandboxError::cannot("build an image, which takes Docker on any runtime", error);
        self.docker.check().await.map_err(why)?;
        self.docker.build(hash, context, options, timeout).await
    }

    async fn sweep(&self) -> Result<(), SandboxError> {
        work::sweep(&shim::folder(&self.settings)?, Shim::find(&self.settings)).await
    }
}
