{{- $labels := include "evalq.labels" (list . "coordinator") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  replicas: {{ .Values.coordinator.replicas }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
        checksum/settings: {{ include "evalq.settings" . | sha256sum }}
    spec:
      # 5 s to leave the Service, 10 s to drain, 5 s for the last telemetry.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      {{- include "evalq.pod" (list . .Values.coordinator) | nindent 6 }}
      containers:
        - name: coordinator
          {{- include "evalq.container" (list . .Values.coordinator) | nindent 10 }}
          args: [coordinator]
          env:
            - {name: EVALQ_CONFIG, value: /etc/evalq/evalq.toml}
            - {name: EVALQ_LISTEN, value: "0.0.0.0:8080"}
            {{- range .Values.coordinator.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom:
            - secretRef: {name: {{ .Values.secrets.services }}}
            - secretRef: {name: {{ .Values.secrets.token }}}
          ports:
            - {name: http, containerPort: 8080}
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: settings, mountPath: /etc/evalq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: {{ .Release.Name }}-settings}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ $labels }}
