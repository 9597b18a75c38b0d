//! Logs on stderr, `/metrics`, and traces, metrics and logs over OTLP, set up by the standard `OTEL_*` variables.
//!
//! A signal that nobody asked for is never set up: its spans are disabled and its metric calls return at once.
//! Exports run on threads of their own behind bounded queues, so no collector can hold up a trial.

mod content;
mod latest;
mod logs;
pub mod metrics;
mod names;
mod otlp;
pub mod spans;
#[cfg(test)]
mod tests;
mod traces;

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use opentelemetry::KeyValue;
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::resource::EnvResourceDetector;
use tokio::sync::mpsc;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

pub use self::spans::traceparent;
use self::traces::Deliveries;

/// How long an exit waits for a collector that accepts nothing.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// How many times that wait is renewed for a collector that is still accepting spans.
const EXIT_RENEWALS: usize = 4;

static REGISTRY: LazyLock<prometheus::Registry> = LazyLock::new(prometheus::Registry::new);

/// Keeps the exporters running. End with [`Telemetry::shutdown`], or the last few seconds are lost.
#[derive(Default)]
#[must_use]
pub struct Telemetry {
    flushes: Vec<Box<dyn FnOnce() -> OTelSdkResult + Send + Sync>>,
    deliveries: Deliveries,
}

/// Call it once, inside the Tokio runtime. `serve_metrics` makes [`prometheus_text`] work.
pub fn init(service: &'static str, serve_metrics: bool) -> anyhow::Result<Telemetry> {
    evalq_core::tls::install_tls_provider();
    let resource = LazyLock::new(|| resource(service));
    let mut telemetry = Telemetry::default();

    let span_layer = otlp::span_exporter()?.map(|exporter| {
        let provider = traces::provider(exporter, resource.clone(), telemetry.deliveries.clone());
        let layer = traces::layer(&provider);
        telemetry.flushes.push(Box::new(move || provider.shutdown()));
        layer
    });

    let log_layer = otlp::log_exporter()?.map(|exporter| {
        let provider =
            SdkLoggerProvider::builder().with_resource(resource.clone()).with_batch_exporter(exporter).build();
        let layer = logs::otlp_layer(&provider);
        telemetry.flushes.push(Box::new(move || provider.shutdown()));
        layer
    });

    let metric_exporter = otlp::metric_exporter()?;
    if serve_metrics || metric_exporter.is_some() {
        let mut builder = SdkMeterProvider::builder().with_resource(resource.clone());
        if let Some(exporter) = metric_exporter {
            builder = builder.with_periodic_exporter(exporter);
        }
        if serve_metrics {
            let reader = opentelemetry_prometheus::exporter().with_registry(REGISTRY.clone()).scope_info_enabled(false);
            builder = builder.with_reader(reader.build()?);
        }
        let provider = builder.build();
        metrics::install(&provider.meter(names::SCOPE));
        telemetry.flushes.push(Box::new(move || provider.shutdown()));
    }

    // Without this, the registry would keep every span for layers that are not there.
    let traced = span_layer.is_some();
    tracing_subscriber::registry()
        .with(filter_fn(move |metadata| traced || metadata.is_event()))
        .with(logs::stderr_layer()?)
        .with(span_layer)
        .with(log_layer.transpose()?)
        .try_init()
        .context("telemetry is already set up")?;
    Ok(telemetry)
}

impl Telemetry {
    /// Sends what is still queued, for as long as the collector keeps up.
    pub async fn shutdown(self) {
        let (flushing, mut all_flushed) = mpsc::channel::<()>(1);
        for flush in self.flushes {
            let flushing = flushing.clone();
            // Not `spawn_blocking`, since the runtime would wait for a stuck export when it is dropped.
            std::thread::spawn(move || {
                // The SDK logs its own failures.
                let _ = flush();
                drop(flushing);
            });
        }
        drop(flushing);
        for _ in 0..=EXIT_RENEWALS {
            let before = self.deliveries.count();
            if tokio::time::timeout(EXIT_TIMEOUT, all_flushed.recv()).await.is_ok() || self.deliveries.count() == before
            {
                return;
            }
        }
    }
}

/// The body of `/metrics`.
pub fn prometheus_text() -> String {
    prometheus::TextEncoder::new().encode_to_string(&REGISTRY.gather()).unwrap_or_else(|error| {
        tracing::error!(%error, "could not write the metrics");
        String::new()
    })
}

/// Later attributes replace earlier ones, so the operator's variables take precedence.
fn resource(service: &'static str) -> Resource {
    Resource::builder()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("service.instance.id", hex::encode(rand::random::<[u8; 8]>())))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

/// An empty variable counts as unset, as the OpenTelemetry specification asks.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether a span or an event comes from evalq and not from a dependency.
fn is_ours(metadata: &tracing::Metadata) -> bool {
    metadata.target().starts_with("evalq")
}
