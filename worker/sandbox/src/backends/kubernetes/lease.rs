//! Has the cluster itself remove the pods of a worker that has died, wherever that worker ran.
//!
//! The pods belong to a Job that runs nothing. The worker keeps putting off the Job's deadline. When it stops, the Job
//! fails and is deleted, and the garbage collector deletes the pods.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::api::{Api, Kind};
use super::manifest::NAME_LABEL;
use crate::backends::random_name;
use crate::error::SandboxError;

const LEASE_SECONDS: u64 = 30;
const RENEWAL_PERIOD: Duration = Duration::from_secs(5);

/// A worker has a lease only while it has pods.
#[derive(Default)]
pub struct Leases(Mutex<Weak<Lease>>);

pub struct Lease {
    /// For a pod's `ownerReferences`.
    pub owner: Value,
    api: Api,
    name: String,
    /// Ends if the Job is gone.
    renewal: AbortOnDropHandle<()>,
}

impl Leases {
    pub async fn current(&self, api: &Api) -> Result<Arc<Lease>, SandboxError> {
        let mut current = self.0.lock().await;
        if let Some(lease) = current.upgrade().filter(|lease| !lease.renewal.is_finished()) {
            return Ok(lease);
        }
        let (name, began) = (random_name("evalq-lease"), Instant::now());
        let created = create_job(api, &name, false).await?;
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": created["metadata"]["uid"]});
        let renewal = AbortOnDropHandle::new(tokio::spawn(renew(api.clone(), name.clone(), began)));
        let lease = Arc::new(Lease { owner, api: api.clone(), name, renewal });
        *current = Arc::downgrade(&lease);
        Ok(lease)
    }
}

impl Lease {
    /// The last holder deletes the Job. If that fails, it lapses.
    pub async fn release(self: Arc<Self>) {
        if let Some(lease) = Arc::into_inner(self) {
            let _ = lease.api.delete(Kind::Job, &lease.name).await;
        }
    }
}

pub async fn create_job(api: &Api, name: &str, dry_run: bool) -> Result<Value, SandboxError> {
    let job = json!({
        "metadata": {"name": name, "labels": {NAME_LABEL: "evalq-lease"}},
        "spec": {
            "parallelism": 0,
            "activeDeadlineSeconds": LEASE_SECONDS,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "unused", "image": "unused"}]}},
        },
    });
    let created = api.create(Kind::Job, &job, dry_run).await;
    created.map_err(|error| SandboxError::cannot("create the Job that owns sandboxes", error))
}

/// The deadline counts from the Job's start, so the worker's clock need not agree with the cluster's.
async fn renew(api: Api, name: String, began: Instant) {
    loop {
        sleep(RENEWAL_PERIOD).await;
        let later = json!({"spec": {"activeDeadlineSeconds": began.elapsed().as_secs() + LEASE_SECONDS}});
        match timeout(RENEWAL_PERIOD * 2, api.patch(Kind::Job, &name, later)).await {
            Ok(Ok(Some(_))) => {}
            Ok(Ok(None)) => return tracing::warn!(job = name, "the lease on this worker's sandboxes has lapsed"),
            Ok(Err(error)) => tracing::warn!(%error, job = name, "cannot renew the lease on this worker's sandboxes"),
            Err(_) => tracing::warn!(job = name, "Kubernetes is slow to renew the lease on this worker's sandboxes"),
        }
    }
}
