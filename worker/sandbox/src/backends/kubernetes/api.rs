//! The few calls on the API server that sandboxes need. Objects stay JSON, since their Rust types would make the binary much larger.

use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::client::Connection;
use kube::core::Request;
use kube::core::params::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, WatchParams};
use kube::core::subresource::AttachParams;
use kube::core::watch::WatchEvent;
use serde_json::Value;

use crate::error::SandboxError;

const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    pub namespace: String,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Pod,
    ConfigMap,
    Job,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// `None` if the server did not answer.
    pub status: Option<u16>,
    pub message: String,
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self { status: Some(status.code), message: status.message },
            other => {
                // Some of these repeat their causes, and some leave them out.
                let error = anyhow::Error::new(other);
                let (message, cause) = (error.to_string(), error.root_cause().to_string());
                Self {
                    status: None,
                    message: if message.contains(&cause) { message } else { format!("{message}: {cause}") },
                }
            }
        }
    }
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

impl Api {
    /// By `KUBECONFIG` or `~/.kube/config`, else as the pod that this runs in.
    pub async fn connect(namespace: Option<&str>) -> Result<Self, SandboxError> {
        evalq_core::tls::install_tls_provider();
        let advice = "Set KUBECONFIG, or run in a pod that has a service account's token";
        let failed = |error| SandboxError::cannot("reach Kubernetes", ApiError::from(error)).with_advice(advice);
        let client = kube::Client::try_default().await.map_err(failed)?;
        Ok(Self { namespace: namespace.unwrap_or(client.default_namespace()).into(), client })
    }

    pub async fn create(&self, kind: Kind, object: &Value, dry_run: bool) -> Result<Value, ApiError> {
        let options = PostParams { dry_run, ..Default::default() };
        self.call(self.requests(kind).create(&options, object.to_string().into())).await
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Option<Value>, ApiError> {
        unless_missing(self.call(self.requests(kind).get(name, &GetParams::default())).await)
    }

    pub async fn exists(&self, kind: Kind, name: &str) -> Result<bool, ApiError> {
        Ok(unless_missing(self.call(self.requests(kind).get_metadata(name, &GetParams::default())).await)?.is_some())
    }

    /// `None` if there is no such object.
    pub async fn patch(&self, kind: Kind, name: &str, changes: Value) -> Result<Option<Value>, ApiError> {
        unless_missing(
            self.call(self.requests(kind).patch(name, &PatchParams::default(), &Patch::Merge(changes))).await,
        )
    }

    /// With all that it owns.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<(), ApiError> {
        unless_missing(self.call(self.requests(kind).delete(name, &DeleteParams::background())).await).map(drop)
    }

    pub async fn delete_all(&self, kind: Kind, which: &ListParams) -> Result<(), ApiError> {
        self.call(self.requests(kind).delete_collection(&DeleteParams::background(), which)).await.map(drop)
    }

    /// The states of a pod that follow this one, with `None` for its deletion. The stream ends at any error, and after `seconds`.
    pub async fn changes(&self, pod: &Value, seconds: u32) -> impl Stream<Item = Option<Value>> + use<> {
        let [name, version] = ["name", "resourceVersion"].map(|key| pod["metadata"][key].as_str().unwrap_or_default());
        let options = WatchParams::default().fields(&format!("metadata.name={name}")).timeout(seconds);
        let request = self.requests(Kind::Pod).watch(&options.disable_bookmarks(), version);
        let events =
            within_time(async { self.client.request_events(request.map_err(kube::Error::BuildRequest)?).await });
        let events = futures::stream::iter(events.await.ok()).flatten();
        let state = |event| match event {
            Ok(WatchEvent::Modified(pod)) => Some(Some(pod)),
            Ok(WatchEvent::Deleted(_)) => Some(None),
            _ => None,
        };
        let overdue = tokio::time::sleep(Duration::from_secs(u64::from(seconds) + 1));
        events.scan((), move |(), event| std::future::ready(state(event))).take_until(overdue)
    }

    pub async fn exec(&self, pod: &str, container: &str, words: &[&str]) -> Result<Connection, ApiError> {
        let options = AttachParams::default().container(container).stdin(true);
        let request = self.requests(Kind::Pod).exec(pod, words.iter().copied(), &options);
        within_time(async { self.client.connect(request.map_err(kube::Error::BuildRequest)?).await }).await
    }

    fn requests(&self, kind: Kind) -> Request {
        let (group, plural) = match kind {
            Kind::Pod => ("api/v1", "pods"),
            Kind::ConfigMap => ("api/v1", "configmaps"),
            Kind::Job => ("apis/batch/v1", "jobs"),
        };
        Request::new(format!("/{group}/namespaces/{}/{plural}", self.namespace))
    }

    async fn call(&self, request: Built) -> Result<Value, ApiError> {
        within_time(async { self.client.request(request.map_err(kube::Error::BuildRequest)?).await }).await
    }
}

async fn within_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    let late = || ApiError { status: None, message: format!("no answer within {} s", CALL_TIMEOUT.as_secs()) };
    Ok(evalq_core::awake::timeout(CALL_TIMEOUT, call).await.ok_or_else(late)??)
}

fn unless_missing(answer: Result<Value, ApiError>) -> Result<Option<Value>, ApiError> {
    match answer {
        Err(ApiError { status: Some(404), .. }) => Ok(None),
        other => other.map(Some),
    }
}
