# Stand-ins for the Compose stack's registry images, from Debian's packages. They take the same settings.
ARG BASE_IMAGE=evalq-debian:base

FROM ${BASE_IMAGE} AS packages
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        postgresql-15 prometheus rabbitmq-server redis-server \
    && rm -rf /var/lib/apt/lists/* /var/lib/rabbitmq/.erlang.cookie

FROM packages AS postgres
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
RUN install -d -o postgres -m 700 "$PGDATA"
COPY postgres /usr/local/bin/start-postgres
USER postgres
STOPSIGNAL SIGINT
CMD ["start-postgres"]

FROM packages AS rabbitmq
ENV RABBITMQ_LOGS=- RABBITMQ_NODENAME=rabbit@localhost
USER rabbitmq
CMD ["/usr/lib/rabbitmq/bin/rabbitmq-server"]

FROM packages AS redis
USER redis

FROM packages AS prometheus
RUN install -d -o prometheus /prometheus
USER prometheus
ENTRYPOINT ["prometheus"]
