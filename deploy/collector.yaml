# An OpenTelemetry Collector that takes OTLP from evalq and forwards it, with retries, to the backend in BACKEND_URL.
# It asks for no credentials, so keep its ports on a private network.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 400}
  batch: {send_batch_size: 2048, send_batch_max_size: 2048}

exporters:
  otlphttp:
    endpoint: ${env:BACKEND_URL}

service:
  pipelines:
    traces: &forward
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlphttp]
    metrics: *forward
    logs: *forward
