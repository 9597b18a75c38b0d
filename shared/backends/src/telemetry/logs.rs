//! Sends log events to stderr and to OTLP, as `EVALQ_LOG` selects them.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use parking_lot::Mutex;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{FilterExt, Targets, filter_fn};
use tracing_subscriber::layer::{Context, Filter};
use tracing_subscriber::registry::LookupSpan;

use super::{content, is_ours, variable};

/// The AMQP client logs every failed try to reconnect. Its errors reach us too, and we report an outage sparingly.
const DEFAULT_FILTER: &str = "error,lapin=off,evalq=info";
const EXPORT_ERROR_INTERVAL: Duration = Duration::from_secs(60);

pub fn stderr_layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> anyhow::Result<impl Layer<S>> {
    Ok(tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && variable("NO_COLOR").is_none())
        .with_target(false)
        // The fallback is `eprintln!`, which panics when stderr is a closed pipe.
        .log_internal_errors(false)
        .with_filter(selected()?.and(filter_fn(|metadata| metadata.is_event())).and(ExportErrorThrottle::default())))
}

/// Leaves out dependencies, whose events may hold request bodies, or be caused by the export itself. Our own
/// debug lines may quote a prompt or an output, so they count as content.
pub fn otlp_layer<S: Subscriber + for<'a> LookupSpan<'a>>(
    provider: &SdkLoggerProvider,
) -> anyhow::Result<impl Layer<S> + use<S>> {
    let finest = if content::wanted() { Level::TRACE } else { Level::INFO };
    let ours = filter_fn(move |metadata| metadata.is_event() && is_ours(metadata) && *metadata.level() <= finest);
    Ok(OpenTelemetryTracingBridge::new(provider).with_filter(selected()?.and(ours)))
}

fn selected() -> anyhow::Result<Targets> {
    let filter = variable("EVALQ_LOG");
    filter.as_deref().unwrap_or(DEFAULT_FILTER).parse().context("EVALQ_LOG is not a filter such as `error,evalq=debug`")
}

/// A dead collector fails every export. This logs at most one such error a minute.
#[derive(Default)]
struct ExportErrorThrottle {
    last: Mutex<Option<Instant>>,
}

impl<S> Filter<S> for ExportErrorThrottle {
    fn enabled(&self, _: &Metadata, _: &Context<S>) -> bool {
        true
    }

    fn callsite_enabled(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::always()
    }

    fn event_enabled(&self, event: &Event, _: &Context<S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() != Level::ERROR || !metadata.target().starts_with("opentelemetry") {
            return true;
        }
        let mut last = self.last.lock();
        let due = last.is_none_or(|last| last.elapsed() >= EXPORT_ERROR_INTERVAL);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}
