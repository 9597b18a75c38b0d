{{/* Takes the root and a component's name. */}}
{{- define "evalq.labels" -}}
{app.kubernetes.io/name: evalq, app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}

{{/* Workers may make any pod there, which could mount the secrets if they were beside it. */}}
{{- define "evalq.sandboxNamespace" -}}
{{- $name := .Values.sandboxes.namespace | default (printf "%s-sandboxes" .Release.Namespace) }}
{{- if eq $name .Release.Namespace }}{{ fail "sandboxes.namespace must not be the release's own namespace" }}{{ end }}
{{- $name }}
{{- end }}

{{/* A map as an inline table of TOML. `--set a=true` gives a boolean, where Kubernetes takes only text. */}}
{{- define "evalq.table" -}}
{{- $pairs := list }}
{{- range $key, $value := . }}
{{- $typed := eq $key "tolerationSeconds" | ternary (int64 $value) (toString $value) }}
{{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (toJson $typed)) }}
{{- end }}
{{- printf "{%s}" (join ", " $pairs) }}
{{- end }}

{{- define "evalq.settings" -}}
{{ .Values.settings }}
{{- with .Values.sandboxes }}
{{- if .enabled }}

[kubernetes]
namespace = {{ include "evalq.sandboxNamespace" $ | toJson }}
{{- with .runtimeClass }}
runtime_class = {{ toJson . }}
{{- end }}
{{- with .priorityClass }}
priority_class = {{ toJson . }}
{{- end }}
node_selector = {{ include "evalq.table" .nodeSelector }}
tolerations = [{{ range .tolerations }}{{ include "evalq.table" . }}, {{ end }}]
pull_secrets = {{ toJson .pullSecrets }}
labels = {{ include "evalq.table" .labels }}
annotations = {{ include "evalq.table" .annotations }}
user_namespaces = {{ .userNamespaces }}
{{- $cpu := toString .cpuRequest }}
cpu_request = {{ if hasSuffix "m" $cpu }}{{ divf (trimSuffix "m" $cpu) 1000 }}{{ else }}{{ $cpu }}{{ end }}
memory_request = {{ toJson .memoryRequest }}
{{- end }}
{{- end }}
{{ end }}

{{/* What both kinds of pod have in their spec. Takes the root and the component's values. */}}
{{- define "evalq.pod" -}}
# Service links would add EVALQ_* variables that are not settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets:
  {{- range (first .).Values.imagePullSecrets }}
  - {name: {{ quote . }}}
  {{- end }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- end }}

{{/* The same, for their containers. */}}
{{- define "evalq.container" -}}
image: {{ required "set `image` to an image that you have built from deploy/Dockerfile" (first .).Values.image | quote }}
readinessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 5
# Only the port: when a service is down evalq waits for it, and a restart would not help.
livenessProbe:
  tcpSocket: {port: http}
  periodSeconds: 10
  failureThreshold: 6
resources: {{ toJson (last .).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
