{{- if .Values.autoscaling.enabled }}
# KEDA scales the workers on the backlog in the database. RabbitMQ holds only a short window of it.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .Release.Name }}-worker
spec:
  scaleTargetRef: {name: {{ .Release.Name }}-worker}
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  pollingInterval: 15
  cooldownPeriod: 300
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ .Values.autoscaling.prometheus | quote }}
        # Running trials count too, or busy workers would be removed as soon as the backlog is empty.
        # With no coordinator reporting, the query is empty, which is an error and not an order to scale to 0.
        query: |
          ((sum(max by (lane) (evalq_backlog_trials)) or vector(0)) + (sum(evalq_worker_trials) or vector(0)))
          and on () evalq_workers
        ignoreNullValues: "false"
        # Trials for each worker.
        threshold: {{ int .Values.worker.concurrency | quote }}
{{- end }}
