{{- /* A misspelt key would otherwise be ignored, and might leave sandboxes without their runtime class. */}}
{{- $known := list "enabled" "namespace" "createNamespace" "allowServices" "quota" "runtimeClass" "priorityClass" }}
{{- $known = concat $known (list "nodeSelector" "tolerations" "pullSecrets" "labels" "annotations" "userNamespaces") }}
{{- $known = concat $known (list "cpuRequest" "memoryRequest") }}
{{- range keys .Values.sandboxes }}
{{- if not (has . $known) }}{{ fail (printf "sandboxes.%s is unknown; expected one of %s" . (join ", " $known)) }}{{ end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
data:
  evalq.toml: {{ include "evalq.settings" . | toJson }}
