apiVersion: 1
providers:
  - name: evalq
    type: file
    options: {path: /etc/grafana/dashboards}
