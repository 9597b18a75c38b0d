# Postgres, RabbitMQ and Redis must exist, and so must the three secrets. See docs/deploy.md.

# evalq publishes no image. Build deploy/Dockerfile and push it to a registry of your own.
image: ""
imagePullSecrets: []

secrets:
  # EVALQ_DATABASE_URL, EVALQ_AMQP_URL and EVALQ_REDIS_URL.
  services: evalq-services
  # EVALQ_TOKEN, for the coordinators.
  token: evalq-token
  # Provider keys, for the workers.
  keys: evalq-keys

# The text of evalq.toml, without [kubernetes], which is made from `sandboxes`: --set-file settings=evalq.toml.
# Sandboxes' images are pulled only from the `registries` under its [policy].
settings: ""

coordinator:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  env: []
  nodeSelector: {}
  tolerations: []

worker:
  # Unless `autoscaling` is enabled.
  replicas: 2
  concurrency: 64
  sandboxes: 64
  # Seconds for which a worker that is told to stop waits for the turns in hand.
  grace: 120
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  env: []
  nodeSelector: {}
  tolerations: []
  serviceAccountAnnotations: {}
  # A docker-registry secret, with which workers read the ENTRYPOINT, CMD and HEALTHCHECK of private images.
  registryLogin: ""

# Needs KEDA, and a Prometheus that scrapes the pods.
autoscaling:
  enabled: false
  prometheus: http://prometheus.monitoring.svc:9090
  minReplicas: 0
  maxReplicas: 20

sandboxes:
  # Without them, workers get no role and no token.
  enabled: true
  # By default the release's namespace with `-sandboxes`. It must hold nothing else.
  namespace: ""
  createNamespace: true
  # Admits sandboxes with services, whose containers start with SYS_ADMIN.
  allowServices: false
  # The `hard` of a ResourceQuota, such as {pods: 500}.
  quota: {}
  # These are the keys of [kubernetes]. See docs/kubernetes.md.
  runtimeClass: ""
  priorityClass: ""
  nodeSelector: {}
  tolerations: []
  pullSecrets: []
  labels: {}
  annotations: {}
  userNamespaces: false
  cpuRequest: 0.1
  memoryRequest: 256Mi
