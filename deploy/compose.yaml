# A whole cluster on one host. Run ./init first. Only the coordinator and Grafana have a port, and only on loopback.

x-evalq: &evalq
  image: ${EVALQ_IMAGE:-evalq:local}
  restart: unless-stopped
  # A drain takes at most 10 s, and the last telemetry 5 s.
  stop_grace_period: 20s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [default, services]
  # They start in any order. This is for stopping, when a drain still needs the services.
  depends_on: [postgres, rabbitmq, redis]
  volumes:
    - ./evalq.toml:/etc/evalq.toml:ro

x-settings: &settings
  EVALQ_CONFIG: /etc/evalq.toml
  EVALQ_DATABASE_URL: postgres://evalq:${POSTGRES_PASSWORD:?run ./init}@postgres/evalq
  EVALQ_AMQP_URL: amqp://evalq:${RABBITMQ_PASSWORD:?run ./init}@rabbitmq/%2f
  EVALQ_REDIS_URL: redis://default:${REDIS_PASSWORD:?run ./init}@redis
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

services:
  coordinator:
    <<: *evalq
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [coordinator]
    environment:
      <<: *settings
      EVALQ_LISTEN: 0.0.0.0:8080
      EVALQ_TOKEN: ${EVALQ_TOKEN:?run ./init}
    ports: ["127.0.0.1:${COORDINATOR_PORT:-8080}:8080"]

  worker:
    <<: *evalq
    command: [worker]
    env_file: worker.env
    environment:
      <<: *settings
      EVALQ_METRICS_LISTEN: 0.0.0.0:9464

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:15-bookworm}
    restart: unless-stopped
    networks: [services]
    shm_size: 256m
    environment:
      POSTGRES_USER: evalq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./init}
    volumes: ["postgres:/var/lib/postgresql/data"]

  # This and Redis keep no volume: what they hold is rebuilt from the database.
  rabbitmq:
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.1}
    restart: unless-stopped
    networks: [services]
    environment:
      RABBITMQ_DEFAULT_USER: evalq
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?run ./init}

  redis:
    image: ${REDIS_IMAGE:-redis:7.2}
    restart: unless-stopped
    networks: [services]
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?run ./init}"]

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./init}
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

  collector:
    image: ${COLLECTOR_IMAGE:-otel/opentelemetry-collector:0.130.0}
    profiles: [collector]
    restart: unless-stopped
    environment:
      BACKEND_URL: ${BACKEND_URL:-}
    volumes: ["./collector.yaml:/etc/otelcol/config.yaml:ro"]

networks:
  services: {internal: true}

volumes:
  postgres:
  prometheus:
  grafana:
