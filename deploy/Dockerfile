# One image for the coordinator, the worker and the CLI. From the repository's root:
#   docker build -f deploy/Dockerfile -t evalq .
# With `--target prebuilt`, the context is instead a folder that holds an `evalq` binary.
ARG BUILD_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${RUNTIME_IMAGE} AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /tmp evalq
USER 10001
WORKDIR /tmp
ENTRYPOINT ["evalq"]

FROM runtime AS prebuilt
COPY evalq /usr/local/bin/

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked

FROM runtime
COPY --from=build /src/target/dist/evalq /usr/local/bin/
