{{- if .Values.sandboxes.enabled }}
{{- $namespace := include "evalq.sandboxNamespace" . }}
# The right to make any pod is the right to be root on a node. This admits only pods like those of sandboxes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $namespace }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
    - name: added
      expression: variables.containers.map(c, c.?securityContext.?capabilities.?add.orValue([]))
  validations:
    - message: a sandbox may not share the node's namespaces or ports
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) &&
        !object.spec.?hostIPC.orValue(false) && variables.containers.all(c, !has(c.ports))
    - message: a sandbox may have no probe or hook, which the node would carry out
      expression: >-
        variables.containers.all(c, !has(c.livenessProbe) && !has(c.readinessProbe) && !has(c.startupProbe) && !has(c.lifecycle))
    - message: a sandbox may have only empty volumes and ConfigMaps, and no secret or token
      expression: >-
        object.spec.?volumes.orValue([]).all(v,
          has(v.emptyDir) || has(v.projected) && v.projected.sources.all(s, has(s.configMap))) &&
        variables.containers.all(c, !has(c.envFrom) && c.?env.orValue([]).all(e, !e.?valueFrom.?secretKeyRef.hasValue()))
    - message: a sandbox may not be privileged, or leave the runtime's default profiles
      expression: >-
        object.spec.?securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault' &&
        !has(object.spec.securityContext.appArmorProfile) && !has(object.spec.securityContext.seLinuxOptions) &&
        variables.containers.all(c, !has(c.securityContext) || !c.securityContext.?privileged.orValue(false) &&
          !has(c.securityContext.seccompProfile) && !has(c.securityContext.appArmorProfile) &&
          !has(c.securityContext.seLinuxOptions) && c.securityContext.?procMount.orValue('Default') == 'Default')
    - message: a sandbox may add only the capabilities that its process 1 needs
      expression: variables.added.all(names, names.all(name, name in ['LEASE', 'NET_ADMIN', 'NET_RAW', 'SYS_ADMIN']))
    {{- if not .Values.sandboxes.allowServices }}
    - message: sandboxes with `services` are not allowed; the operator can set sandboxes.allowServices in the chart
      expression: variables.added.all(names, !('SYS_ADMIN' in names))
    {{- end }}
    {{- with .Values.sandboxes.runtimeClass }}
    - message: a sandbox must have the runtime class {{ . }}
      expression: object.spec.?runtimeClassName.orValue('') == {{ toJson . }}
    {{- end }}
    {{- with .Values.sandboxes.nodeSelector }}
    - message: a sandbox must have the chart's node selector
      expression: >-
        !has(object.spec.nodeName)
        {{- range $key, $value := . }} && object.spec.?nodeSelector[?{{ toJson $key }}].orValue('') == {{ toString $value | toJson }}{{ end }}
    {{- end }}
    {{- if .Values.sandboxes.userNamespaces }}
    - message: a sandbox must have a user namespace
      expression: "!object.spec.?hostUsers.orValue(true)"
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $namespace }}
spec:
  policyName: {{ $namespace }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ $namespace }}}
{{- end }}
