{{- if .Values.sandboxes.enabled }}
{{- $namespace := include "evalq.sandboxNamespace" . }}
{{- if .Values.sandboxes.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    # The baseline level has no NET_ADMIN. admission.yaml stands in for it.
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
---
# All that workers may do in the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-worker
  namespace: {{ $namespace }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, watch, delete, deletecollection]}
  # The channels to the sandboxes.
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
  # The program that is their process 1.
  - {apiGroups: [""], resources: [configmaps], verbs: [create, get]}
  # The lease that takes a dead worker's pods with it.
  - {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-worker
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-worker}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-worker, namespace: {{ .Release.Namespace }}}
---
# A second barrier. Sandboxes take their own interface down, and their traffic goes through the worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-no-network
  namespace: {{ $namespace }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
{{- with .Values.sandboxes.quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $.Release.Name }}
  namespace: {{ $namespace }}
spec:
  hard: {{ toJson . }}
{{- end }}
{{- end }}
