apiVersion: apps/v1
kind: Deployment
metadata:
  name: evalq-coordinator
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: evalq, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: evalq, app.kubernetes.io/component: coordinator}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      # 5 s to leave the Service, 10 s to drain, 5 s for the last telemetry.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      # Service links would add EVALQ_* variables that are not settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: evalq
          args: [coordinator]
          env:
            - {name: EVALQ_CONFIG, value: /etc/evalq/evalq.toml}
            - {name: EVALQ_LISTEN, value: "0.0.0.0:8080"}
          envFrom:
            - secretRef: {name: evalq-services}
            - secretRef: {name: evalq-token}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
          # Only the port: when a service is down evalq waits for it, and a restart would not help.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/evalq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: evalq-settings}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: evalq-coordinator
spec:
  selector: {app.kubernetes.io/name: evalq, app.kubernetes.io/component: coordinator}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: evalq-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: evalq, app.kubernetes.io/component: coordinator}
