{{- $labels := include "evalq.labels" (list . "worker") -}}
{{- $worker := .Values.worker -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-worker
  annotations: {{ toJson $worker.serviceAccountAnnotations }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-worker
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        checksum/settings: {{ include "evalq.settings" . | sha256sum }}
    spec:
      # The worker's grace, then 6 s to checkpoint trials and hand them back, and 5 s for the last telemetry.
      terminationGracePeriodSeconds: {{ add $worker.grace 15 }}
      serviceAccountName: {{ .Release.Name }}-worker
      automountServiceAccountToken: {{ .Values.sandboxes.enabled }}
      {{- include "evalq.pod" (list . $worker) | nindent 6 }}
      containers:
        - name: worker
          {{- include "evalq.container" (list . $worker) | nindent 10 }}
          args: [worker]
          env:
            - {name: EVALQ_CONFIG, value: /etc/evalq/evalq.toml}
            - {name: EVALQ_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: EVALQ_CONCURRENCY, value: {{ int $worker.concurrency | quote }}}
            - {name: EVALQ_SANDBOXES, value: {{ int $worker.sandboxes | quote }}}
            - {name: EVALQ_GRACE, value: {{ int $worker.grace | quote }}}
            {{- if .Values.sandboxes.enabled }}
            - {name: EVALQ_SANDBOX_RUNTIME, value: kubernetes}
            {{- end }}
            {{- if $worker.registryLogin }}
            - {name: DOCKER_CONFIG, value: /etc/registry-login}
            {{- end }}
            {{- range $worker.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom:
            - secretRef: {name: {{ .Values.secrets.services }}}
            - secretRef: {name: {{ .Values.secrets.keys }}}
          ports:
            - {name: http, containerPort: 9464}
          volumeMounts:
            - {name: settings, mountPath: /etc/evalq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $worker.registryLogin }}
            - {name: registry-login, mountPath: /etc/registry-login, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ .Release.Name }}-settings}}
        - {name: tmp, emptyDir: {}}
        {{- with $worker.registryLogin }}
        - {name: registry-login, secret: {secretName: {{ . }}, items: [{key: .dockerconfigjson, path: config.json}]}}
        {{- end }}
