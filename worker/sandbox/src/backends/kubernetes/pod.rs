//! One pod: its creation, the wait for it, the channels to its guests, and its removal.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::awake::{self, Instant};
use evalq_guest::pod::CONNECT_FLAG;
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, DuplexStream};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::api::{Api, ApiError, Kind};
use super::status::{self, Progress};
use super::{Kubernetes, exec, manifest};
use crate::backends::random_name;
use crate::backends::teardown::Teardown;
use crate::error::SandboxError;
use crate::guest::channel::{Channel, Disconnect, GuestProcess};

/// A wait is looked at afresh this often.
const WATCH_SECONDS: u32 = 10;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const QUOTA_PAUSE: Duration = Duration::from_secs(3);
/// For a pod that has a node to pull its images and start.
const START_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long the API server may be away during a wait.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the kubelet may take to report that a container has ended, or to remove a pod.
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);
/// After this, a trial's further sandbox stops asking for room, which trials that wait for the same may all be holding.
const ROOM_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Pod {
    api: Api,
    name: String,
}

impl Kubernetes {
    /// Waits for room for as long as it takes, and then until these containers run. Gives the pod's state too.
    pub(super) async fn launch(
        &self,
        mut manifest: Value,
        containers: &[&str],
        teardown: &mut Teardown,
    ) -> Result<(Pod, Value), SandboxError> {
        let mut room_timeout = teardown.trial_has_other_sandbox().then_some(ROOM_TIMEOUT);
        loop {
            let pod = self.create(manifest.clone(), room_timeout, teardown).await?;
            if let Some(state) = self.wait(&pod, containers, room_timeout).await? {
                return Ok((pod, state));
            }
            pod.remove().await;
            if room_timeout.take().is_some() {
                manifest::request_nothing(&mut manifest);
            }
        }
    }

    async fn create(
        &self,
        mut manifest: Value,
        room_timeout: Option<Duration>,
        teardown: &mut Teardown,
    ) -> Result<Pod, SandboxError> {
        let api = self.api().await?;
        self.guest_files.ensure(api).await?;
        let (pod, lease) = (Pod { api: api.clone(), name: random_name("evalq") }, self.leases.current(api).await?);
        manifest["metadata"]["name"] = json!(pod.name);
        manifest["metadata"]["ownerReferences"] = json!([lease.owner]);

        // Held by the request in flight, which goes on if the caller gives up, so that the removal comes after it.
        let manifest = Arc::new(Mutex::new(manifest));
        let (removed, in_flight) = (pod.clone(), manifest.clone());
        teardown.add(async move {
            drop(in_flight.lock().await);
            removed.remove().await;
            lease.release().await;
        });
        let began = Instant::now();
        loop {
            let (api, mut manifest) = (api.clone(), manifest.clone().lock_owned().await);
            if room_timeout.is_some_and(|limit| began.elapsed() > limit) {
                manifest::request_nothing(&mut manifest);
            }
            let created = tokio::spawn(async move { api.create(Kind::Pod, &manifest, false).await }).await;
            match created.map_err(|error| SandboxError::cannot("create a pod", error))? {
                Err(error) if is_full(&error) => self.report_wait(&error.message),
                Err(error) => return Err(refusal(error)),
                Ok(_) => return Ok(pod),
            }
            sleep(QUOTA_PAUSE).await;
        }
    }

    /// `None` if it takes another pod, or if no node had room within `room_timeout`.
    pub(super) async fn wait(
        &self,
        pod: &Pod,
        containers: &[&str],
        room_timeout: Option<Duration>,
    ) -> Result<Option<Value>, SandboxError> {
        let (began, mut scheduled) = (Instant::now(), None);
        let verdict = |state: Option<&Value>| {
            let Some(state) = state else { return Some(Err(status::deleted())) };
            match status::progress(state, containers) {
                Progress::Running => Some(Ok(Some(state.clone()))),
                Progress::Failed(error) => Some(Err(error)),
                Progress::Rejected => Some(Ok(None)),
                Progress::Unscheduled(why) => {
                    why.filter(|_| began.elapsed().as_secs() >= WATCH_SECONDS.into())
                        .inspect(|why| self.report_wait(why));
                    room_timeout.is_some_and(|limit| began.elapsed() > limit).then_some(Ok(None))
                }
                Progress::Starting => {
                    (scheduled.get_or_insert_with(Instant::now).elapsed() > START_TIMEOUT).then(|| {
                        let (name, minutes) = (&pod.name, START_TIMEOUT.as_secs() / 60);
                        Err(SandboxError::infrastructure(format!(
                            "the pod {name} did not start within {minutes} minutes"
                        )))
                    })
                }
            }
        };
        // A pod whose ConfigMaps were deleted waits for them.
        let keep_guest_files = async {
            loop {
                sleep(Duration::from_secs(WATCH_SECONDS.into())).await;
                let _ = self.guest_files.ensure(&pod.api).await;
            }
        };
        tokio::select! {
            verdict = pod.follow(verdict) => verdict.map_err(|error| SandboxError::cannot("follow a pod", error))?,
            never = keep_guest_files => never,
        }
    }
}

/// Whether the namespace's quota is used up, or is being counted.
pub fn is_full(error: &ApiError) -> bool {
    match error.status {
        Some(403) => ["exceeded quota", "status unknown for quota"].iter().any(|words| error.message.contains(words)),
        Some(409) => error.message.contains("resourcequotas"),
        _ => false,
    }
}

pub fn refusal(error: ApiError) -> SandboxError {
    match error.status {
        Some(400 | 422) => SandboxError::Refused(format!("Kubernetes refuses the sandbox's pod: {error}")),
        _ => SandboxError::cannot("create a pod", error),
    }
}

impl Pod {
    /// Runs the guest's program with these arguments.
    pub async fn exec(
        &self,
        container: &str,
        arguments: &[&str],
    ) -> Result<(impl AsyncRead + Send + Unpin + use<>, DuplexStream), SandboxError> {
        let (program, began) = (manifest::guest_program(), Instant::now());
        loop {
            match self.api.exec(&self.name, container, &[&[&*program], arguments].concat()).await {
                Ok(connection) => return Ok(exec::streams(connection)),
                // A new node may run pods before the API server can reach its kubelet.
                Err(ApiError { status: None | Some(500..), .. }) if began.elapsed() < OUTAGE_TIMEOUT => {}
                Err(error) => return Err(SandboxError::cannot("reach into a pod", error)),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// The channel to the guest of `container`, through a process in `relay`.
    pub async fn connect(&self, relay: &str, container: &str) -> Result<Channel, SandboxError> {
        let (input, output) = self.exec(relay, &[CONNECT_FLAG, container]).await?;
        Ok(Channel::open(input, output, Container { pod: self.clone(), name: container.into() }))
    }

    /// Shows `verdict` each state until it gives one. The state is `None` once the pod is gone.
    async fn follow<T>(&self, mut verdict: impl FnMut(Option<&Value>) -> Option<T>) -> Result<T, ApiError> {
        let mut answered = Instant::now();
        loop {
            let began = tokio::time::Instant::now();
            match self.api.get(Kind::Pod, &self.name).await {
                Err(error) if answered.elapsed() > OUTAGE_TIMEOUT => return Err(error),
                Err(_) => {}
                Ok(state) => {
                    if let Some(verdict) = verdict(state.as_ref()) {
                        return Ok(verdict);
                    }
                    let mut changes = Box::pin(self.api.changes(&state.unwrap_or_default(), WATCH_SECONDS).await);
                    while let Some(state) = changes.next().await {
                        if let Some(verdict) = verdict(state.as_ref()) {
                            return Ok(verdict);
                        }
                    }
                    answered = Instant::now();
                }
            }
            tokio::time::sleep_until(began + RETRY_PAUSE).await;
        }
    }

    /// If this fails, the pod goes with the worker's lease.
    async fn remove(&self) {
        match self.api.delete(Kind::Pod, &self.name).await {
            Ok(()) => drop(awake::timeout(REPORT_TIMEOUT, self.follow(|state| state.is_none().then_some(()))).await),
            Err(error) => tracing::warn!(%error, pod = self.name, "cannot remove a pod"),
        }
    }
}

struct Container {
    pod: Pod,
    name: String,
}

#[async_trait]
impl GuestProcess for Container {
    async fn diagnose(&self, disconnect: Disconnect) -> SandboxError {
        let ending = self.pod.follow(|state| match state.map(|state| status::ending(state, &self.name)) {
            None => Some(status::deleted()),
            Some(None) if disconnect == Disconnect::TimedOut => {
                Some(SandboxError::infrastructure("the sandbox stopped answering"))
            }
            Some(ending) => ending,
        });
        let ending = awake::timeout(REPORT_TIMEOUT, ending).await.and_then(Result::ok);
        ending.unwrap_or_else(status::lost)
    }
}
