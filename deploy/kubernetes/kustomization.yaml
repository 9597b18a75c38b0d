# Expects Postgres, RabbitMQ and Redis to exist, and the three secrets that docs/deploy.md describes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: evalq
resources: [coordinator.yaml, worker.yaml, autoscaling.yaml]
images:
  # evalq publishes no image. Build deploy/Dockerfile and push it to a registry of your own.
  - {name: evalq, newName: registry.invalid/evalq, newTag: 0.1.0}
configMapGenerator:
  - {name: evalq-settings, files: [evalq.toml]}
