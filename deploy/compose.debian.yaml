# Uses the images that debian/build makes. Debian has no Grafana, so that is left out.
services:
  coordinator: {image: "evalq-debian:evalq"}
  worker: {image: "evalq-debian:evalq"}
  postgres: {image: "evalq-debian:postgres"}
  rabbitmq: {image: "evalq-debian:rabbitmq"}
  redis: {image: "evalq-debian:redis"}
  prometheus: {image: "evalq-debian:prometheus"}
  grafana: {profiles: [grafana]}
