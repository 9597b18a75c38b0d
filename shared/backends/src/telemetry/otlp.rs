//! Reads from the `OTEL_*` variables which signals are exported and how, and builds their exporters.

use std::time::Duration;

use anyhow::{anyhow, bail};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{
    LogExporter, MetricExporter, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, SpanExporter, WithHttpConfig, WithTonicConfig,
};

use super::variable;

#[derive(Debug, PartialEq)]
pub struct Route {
    pub grpc: bool,
    /// Reading the system's certificates takes longer than the rest of start-up, so it is done only for TLS.
    pub tls: bool,
    pub timeout: Duration,
}

impl Route {
    /// `None` unless the signal (`TRACES`, `METRICS` or `LOGS`) has an endpoint or is asked for by name.
    pub fn of(signal: &str, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<Self>> {
        if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        let option = |name: &str| option(signal, name, &variable).map(|value| value.to_ascii_lowercase());
        let endpoint = option("ENDPOINT");
        let wanted = variable(&format!("OTEL_{signal}_EXPORTER"))
            .map_or(endpoint.is_some(), |names| names.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp")));
        if !wanted {
            return Ok(None);
        }
        let grpc = match option("PROTOCOL").as_deref() {
            Some("grpc") => true,
            Some("http/protobuf") | None => false,
            Some(other) => bail!("OTEL_EXPORTER_OTLP_PROTOCOL is `{other}`; evalq speaks `http/protobuf` and `grpc`"),
        };
        let timeout = option("TIMEOUT").and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
        Ok(Some(Self {
            grpc,
            tls: endpoint.is_some_and(|endpoint| !endpoint.starts_with("http://")),
            timeout: timeout.unwrap_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT),
        }))
    }

    fn http_client(&self) -> anyhow::Result<reqwest::blocking::Client> {
        let builder = reqwest::blocking::Client::builder().timeout(self.timeout);
        let builder = if self.tls { builder } else { builder.tls_certs_only([]) };
        // A blocking client must not be built on one of the runtime's threads.
        Ok(std::thread::spawn(|| builder.build()).join().map_err(|_| anyhow!("the HTTP client did not start"))??)
    }
}

/// A signal's own variable, else the common one.
fn option(signal: &str, name: &str, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The SDK quotes an endpoint that it cannot read, password and all.
fn refusal(signal: &str, why: &str) -> anyhow::Error {
    let why = option(signal, "ENDPOINT", variable).map_or(why.into(), |endpoint| why.replace(endpoint.trim(), "…"));
    anyhow!("the OTEL_EXPORTER_OTLP_* variables cannot be used: {why}")
}

/// The three builders have the same methods, but no trait in common.
macro_rules! exporter {
    ($function:ident, $exporter:ident, $signal:literal) => {
        pub fn $function() -> anyhow::Result<Option<$exporter>> {
            let Some(route) = Route::of($signal, variable)? else { return Ok(None) };
            let builder = $exporter::builder();
            let exporter = match route {
                Route { grpc: false, .. } => builder.with_http().with_http_client(route.http_client()?).build(),
                Route { tls: false, .. } => builder.with_tonic().build(),
                _ => builder.with_tonic().with_tls_config(ClientTlsConfig::new().with_enabled_roots()).build(),
            };
            exporter.map(Some).map_err(|error| refusal($signal, &error.to_string()))
        }
    };
}

exporter!(span_exporter, SpanExporter, "TRACES");
exporter!(metric_exporter, MetricExporter, "METRICS");
exporter!(log_exporter, LogExporter, "LOGS");
