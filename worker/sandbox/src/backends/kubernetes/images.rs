//! Learns what an image is by starting a pod of it, in which only the guest's program runs.
//!
//! The nodes pull images, and may have some that no registry has. Kubernetes tells nothing of an image's settings.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bollard::models::ImageConfig;
use evalq_core::awake::{self, Instant};
use evalq_guest::pod::{DESCRIBE_FLAG, Description};
use evalq_guest::wire::read_frame;
use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, OnceCell};

use super::manifest::{Manifest, RELAY};
use super::{Kubernetes, status};
use crate::backends::image::{check_has_registry, check_name, is_fixed, repository, short_name};
use crate::backends::registry::Remote;
use crate::error::SandboxError;
use crate::resources::host::Resources;

/// An answer stands for this long, so that the trials queued behind it do not each start a pod.
const ANSWER_LIFETIME: Duration = Duration::from_secs(60);
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_DESCRIPTION: usize = 4 << 20;
/// The kubelet and the runtime set these.
const CLUSTER_VARIABLES: [&str; 2] = ["KUBERNETES_SERVICE_", "KUBERNETES_PORT"];

/// How a pod names an image.
pub struct Reference {
    pub name: String,
    pub may_pull: bool,
}

pub struct Image {
    pub pinned: Reference,
    /// Its variables, working folder and user.
    pub config: ImageConfig,
    /// The one that it was first started on.
    pub node: Resources,
    in_registry: OnceCell<ImageConfig>,
}

impl Image {
    /// With its entrypoint, command and health check, which only its registry tells. `None` if it has none to ask.
    pub async fn whole_config(&self) -> Result<Option<ImageConfig>, SandboxError> {
        let Reference { name, may_pull } = &self.pinned;
        if !may_pull || !name.contains('@') {
            return Ok(None);
        }
        let asked = self.in_registry.get_or_try_init(async || Ok(Remote::find(name).await?.1.config)).await;
        let ImageConfig { entrypoint, cmd, healthcheck, .. } = asked.cloned().map_err(|error| match error {
            SandboxError::Refused(why) => SandboxError::Refused(format!(
                "the worker needs a login of its own to read an image's ENTRYPOINT, CMD and HEALTHCHECK: {why}"
            )),
            other => other,
        })?;
        Ok(Some(ImageConfig { entrypoint, cmd, healthcheck, ..self.config.clone() }))
    }
}

type Answer = (Instant, Result<Arc<Image>, SandboxError>);

#[derive(Default)]
pub struct Images(parking_lot::Mutex<HashMap<String, Arc<Mutex<Option<Answer>>>>>);

impl Images {
    fn entry(&self, name: &str) -> Arc<Mutex<Option<Answer>>> {
        self.0.lock().entry(name.into()).or_default().clone()
    }
}

impl Kubernetes {
    /// With `is_for_pinning`, a tag is looked up again unless that was just done.
    pub(super) async fn image(&self, name: &str, is_for_pinning: bool) -> Result<Arc<Image>, SandboxError> {
        check_name(name)?;
        let mut known = self.images.entry(name).lock_owned().await;
        match &*known {
            Some((_, Ok(image))) if !is_for_pinning || is_fixed(name) => return Ok(image.clone()),
            Some((at, answer)) if at.elapsed() < ANSWER_LIFETIME => return answer.clone(),
            _ => {}
        }
        let answer = Box::pin(self.probe(name)).await.map(Arc::new);
        if !matches!(answer, Err(SandboxError::Infrastructure(_))) {
            *known = Some((Instant::now(), answer.clone()));
        }
        if let Ok(image) = &answer
            && let Ok(mut as_pinned) = self.images.entry(&image.pinned.name).try_lock()
        {
            as_pinned.clone_from(&known);
        }
        answer
    }

    fn reference(&self, name: &str) -> Reference {
        Reference {
            name: name.into(),
            may_pull: check_has_registry(name).is_ok() && self.policy.may_pull(name).is_ok(),
        }
    }

    async fn probe(&self, name: &str) -> Result<Image, SandboxError> {
        let manifest = Manifest::new(&self.settings, &[self.deployment_label()], &self.reference(name));
        let mut teardown = self.probes.admit(None).await;
        let launched = self.launch(manifest.0, &[RELAY], &mut teardown).await;
        let (pod, state) = launched.map_err(|error| match (error, self.policy.may_pull(name)) {
            (SandboxError::Refused(why), Err(policy)) if why.ends_with(status::NOT_ON_NODE) => {
                SandboxError::Refused(format!("{why}: {policy}"))
            }
            (error, _) => error,
        })?;
        let (output, _input) = pod.exec(RELAY, &[DESCRIBE_FLAG]).await?;
        let read = async {
            let mut bytes = Vec::new();
            output.take(MAX_DESCRIPTION as u64).read_to_end(&mut bytes).await?;
            read_frame::<Description>(&mut &bytes[..], MAX_DESCRIPTION)
        };
        let seen = awake::timeout(DESCRIBE_TIMEOUT, read).await.unwrap_or(Err(std::io::ErrorKind::TimedOut.into()));
        let seen = seen.map_err(|error| SandboxError::cannot(&format!("look into the image {name}"), error))?;
        let id = status::container(&state, RELAY)["imageID"].as_str().unwrap_or_default();
        let node = Resources { cores: seen.cores.into(), memory: seen.memory, is_local: false };
        Ok(Image {
            pinned: self.reference(pinned_name(name, id)),
            config: config(seen),
            node,
            in_registry: OnceCell::new(),
        })
    }
}

/// A node reports a digest in any of the image's repositories, or else its id. Another repository may be closed to the
/// other nodes, so then the name stays.
fn pinned_name<'a>(name: &'a str, id: &'a str) -> &'a str {
    let id = id.rsplit("://").next().unwrap_or(id);
    let is_usable = id.starts_with("sha256:") || short_name(repository(id)) == short_name(repository(name));
    if is_usable && !is_fixed(name) { id } else { name }
}

/// A `HOME` that is the user's own and a working folder of `/` are taken to be defaults.
fn config(Description { env, workdir, user, home, .. }: Description) -> ImageConfig {
    let is_the_images = |(name, value): &(String, String)| match name.as_str() {
        "HOSTNAME" => false,
        "HOME" => *value != home,
        _ => !CLUSTER_VARIABLES.iter().any(|start| name.starts_with(start)),
    };
    let env = env.into_iter().filter(is_the_images).map(|(name, value)| format!("{name}={value}")).collect();
    let working_dir = Some(workdir).filter(|folder| folder != "/");
    ImageConfig { env: Some(env), working_dir, user: Some(user), ..ImageConfig::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_pinned_to_what_any_node_can_find() {
        for (name, id, pinned) in [
            ("debian:12", "docker.io/library/debian@sha256:00", "docker.io/library/debian@sha256:00"),
            ("debian:12", "docker-pullable://debian@sha256:00", "debian@sha256:00"),
            ("debian@sha256:11", "docker.io/library/debian@sha256:00", "debian@sha256:11"),
            ("local", "sha256:00", "sha256:00"),
            ("team/app", "mirror.test/app@sha256:00", "team/app"),
            ("team/app", "", "team/app"),
        ] {
            assert_eq!(pinned_name(name, id), pinned);
        }
    }
}
