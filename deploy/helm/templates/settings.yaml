apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
data:
  evalq.toml: {{ include "evalq.settings" . | toJson }}
