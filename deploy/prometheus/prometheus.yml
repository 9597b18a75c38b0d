# For the Compose stack, whose DNS gives one address for each container of a service.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: evalq-coordinator
    dns_sd_configs:
      - {names: [coordinator], type: A, port: 8080, refresh_interval: 10s}
  - job_name: evalq-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464, refresh_interval: 10s}
