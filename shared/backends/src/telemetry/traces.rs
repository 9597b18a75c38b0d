//! Carries finished spans from `tracing` to an exporter.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, SdkTracer, SdkTracerProvider, SpanData, SpanExporter,
};
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

use super::{content, is_ours, names, variable};

/// Thousands of trials can finish at once, which would overflow the SDK's default of 2,048.
const QUEUED_SPANS: usize = 32_768;
/// Keeps a batch of spans that hold prompts under gRPC's usual limit of 4 MiB.
const BATCH_WITH_CONTENT: usize = 32;

/// For spans that are written after the fact, which `tracing` cannot do.
pub static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub fn provider(
    exporter: impl SpanExporter + 'static,
    resource: Resource,
    deliveries: Deliveries,
) -> SdkTracerProvider {
    let mut batches = BatchConfigBuilder::default();
    if variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
        batches = batches.with_max_queue_size(QUEUED_SPANS);
    }
    if content::wanted() && variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE").is_none() {
        batches = batches.with_max_export_batch_size(BATCH_WITH_CONTENT);
    }
    let processor = BatchSpanProcessor::new(Counted { exporter, deliveries }, batches.build());
    SdkTracerProvider::builder().with_resource(resource).with_span_processor(processor).build()
}

/// Takes evalq's spans only, and no events: those are logs.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(provider: &SdkTracerProvider) -> impl Layer<S> + use<S> {
    tracing_opentelemetry::layer()
        .with_tracer(TRACER.get_or_init(|| provider.tracer(names::SCOPE)).clone())
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false)
        .with_filter(filter_fn(|metadata| metadata.is_span() && is_ours(metadata)))
}

/// The batches that the collector has accepted, by which an exit tells a busy collector from a dead one.
#[derive(Clone, Debug, Default)]
pub struct Deliveries(Arc<AtomicU64>);

impl Deliveries {
    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Debug)]
struct Counted<E> {
    exporter: E,
    deliveries: Deliveries,
}

impl<E: SpanExporter> SpanExporter for Counted<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.exporter.export(batch).await?;
        self.deliveries.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
