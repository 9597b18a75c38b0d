//! Objects in a bucket of S3, or of a server that speaks its API.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig};
use reqwest::{StatusCode, Url};

use super::signing::Sha256;
use super::{ObjectError, Objects};
use crate::http::client_for;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For one request, which carries half a megabyte at most.
const DEADLINE: Duration = Duration::from_secs(30);
/// With none of these the client would ask a cloud's metadata address, and elsewhere wait for it for ever.
const CREDENTIALS: [Key; 5] = [
    Key::AccessKeyId,
    Key::WebIdentityTokenFile,
    Key::ContainerCredentialsRelativeUri,
    Key::ContainerCredentialsFullUri,
    Key::MetadataEndpoint,
];

pub struct Bucket {
    client: AmazonS3,
    prefix: Path,
}

impl Bucket {
    pub fn new(url: &Url, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self, String> {
        let mut builder = AmazonS3Builder::new();
        for (name, value) in variables {
            if let (true, Ok(key)) = (name.starts_with("AWS_") && !value.is_empty(), name.to_lowercase().parse()) {
                builder = builder.with_config(key, value);
            }
        }
        let has = |key: &Key| builder.get_config_value(key).is_some();
        let is_half_given = (has(&Key::WebIdentityTokenFile) && !has(&Key::RoleArn))
            || (has(&Key::ContainerCredentialsFullUri) && !has(&Key::ContainerAuthorizationTokenFile));
        if !CREDENTIALS.iter().any(has) || (is_half_given && !has(&Key::AccessKeyId)) {
            return Err("there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into());
        }
        let endpoint = builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint));
        let endpoint = Url::parse(endpoint.as_deref().unwrap_or("https://s3.amazonaws.com")).ok();
        let endpoint = endpoint.filter(|endpoint| ["http", "https"].contains(&endpoint.scheme()));
        let http = client_for(&endpoint.ok_or("AWS_ENDPOINT_URL must start with https:// or http://")?);
        let http =
            http.connect_timeout(CONNECT_TIMEOUT).timeout(DEADLINE).build().map_err(|error| error.to_string())?;
        let client = builder
            .with_bucket_name(url.host_str().unwrap_or_default())
            .with_http_connector(Transport(HttpClient::new(http)))
            .with_crypto_provider(Arc::new(Sha256))
            // Callers wait for an outage to end, and say so.
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_disable_bulk_delete(true)
            .build();
        let prefix = Path::from_url_path(url.path()).map_err(|error| error.to_string())?;
        Ok(Self { client: client.map_err(|error| error.to_string())?, prefix })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }
}

#[async_trait]
impl Objects for Bucket {
    async fn put(&self, name: &str, content: Bytes) -> Result<(), ObjectError> {
        self.client.put(&self.path(name), content.into()).await.map(drop).map_err(classify)
    }

    async fn get(&self, name: &str) -> Result<Option<Bytes>, ObjectError> {
        unless_missing(async { self.client.get(&self.path(name)).await?.bytes().await }.await)
    }

    async fn delete(&self, name: &str) -> Result<(), ObjectError> {
        unless_missing(self.client.delete(&self.path(name)).await).map(drop)
    }
}

fn unless_missing<T>(result: object_store::Result<T>) -> Result<Option<T>, ObjectError> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some).map_err(classify),
    }
}

fn classify(error: object_store::Error) -> ObjectError {
    let causes = || std::iter::successors(Some(&error as &(dyn Error + 'static)), |&cause| cause.source());
    match causes().last() {
        Some(first) if causes().any(|cause| cause.is::<HttpError>()) => ObjectError::Unavailable(first.to_string()),
        _ => ObjectError::Refused(error.to_string()),
    }
}

/// Turns a status that calls for a retry into a connection error, since `object_store`'s errors hide the status.
#[derive(Clone, Debug)]
struct Transport(HttpClient);

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.0.execute(request).await?;
        let status = response.status();
        let is_transient = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
            || (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED);
        if is_transient {
            return Err(HttpError::new(HttpErrorKind::Unknown, std::io::Error::other(format!("it answers {status}"))));
        }
        Ok(response)
    }
}
