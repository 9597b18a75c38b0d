//! Receives OTLP over HTTP and gRPC on one loopback port, and decodes it.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::trace::v1::Span;

use super::server::Server;

/// A flag for compression and a length. Five zeros are also a whole, empty message.
const GRPC_PREFIX: [u8; 5] = [0; 5];

/// Each request's path and message.
type Received = Arc<Mutex<Vec<(String, Bytes)>>>;

pub struct Collector {
    server: Server,
    received: Received,
}

impl Collector {
    pub fn start() -> Self {
        let received = Received::default();
        Self { server: Server::http(Router::new().fallback(receive).with_state(received.clone())), received }
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    pub fn spans(&self) -> Vec<Span> {
        let resources = self.decode::<ExportTraceServiceRequest>("trace").flat_map(|request| request.resource_spans);
        resources.flat_map(|resource| resource.scope_spans).flat_map(|scope| scope.spans).collect()
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let requests = self.decode::<ExportMetricsServiceRequest>("metrics");
        let scopes = requests.flat_map(|request| request.resource_metrics).flat_map(|resource| resource.scope_metrics);
        scopes.flat_map(|scope| scope.metrics).collect()
    }

    pub fn logs(&self) -> Vec<LogRecord> {
        let resources = self.decode::<ExportLogsServiceRequest>("logs").flat_map(|request| request.resource_logs);
        resources.flat_map(|resource| resource.scope_logs).flat_map(|scope| scope.log_records).collect()
    }

    /// Whether this text is anywhere in anything that was received.
    pub fn saw(&self, text: &str) -> bool {
        self.received.lock().unwrap().iter().any(|(_, message)| String::from_utf8_lossy(message).contains(text))
    }

    fn decode<M: prost::Message + Default>(&self, signal: &'static str) -> impl Iterator<Item = M> {
        let received = self.received.lock().unwrap().clone();
        received.into_iter().filter(move |(path, _)| path.contains(signal)).map(|(_, bytes)| M::decode(bytes).unwrap())
    }
}

async fn receive(State(received): State<Received>, uri: Uri, body: Bytes) -> Response {
    let (message, response) = if uri.path().ends_with("Service/Export") {
        let headers = [("content-type", "application/grpc"), ("grpc-status", "0")];
        (body.slice(GRPC_PREFIX.len()..), (headers, GRPC_PREFIX).into_response())
    } else {
        (body, ().into_response())
    };
    received.lock().unwrap().push((uri.path().into(), message));
    response
}
