apiVersion: apps/v1
kind: Deployment
metadata:
  name: fairlane-api
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: api}
    spec:
      # Or a Service whose name begins with fairlane could set FAIRLANE_* variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: api}
      containers:
        - name: api
          image: fairlane
          args: [api, --host, 0.0.0.0, --config, /policy/policy.toml]
          envFrom:
            - configMapRef: {name: fairlane}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # The Service stops sending requests, and most chats that are under way finish.
            preStop:
              exec:
                command: [sleep, "30"]
          resources:
            requests: {cpu: "1", memory: 512Mi}
            # Three child processes that read tables may take 512 MiB each.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: files, mountPath: /files}
            - {name: cache, mountPath: /home/fairlane/.cache}
            - {name: policy, mountPath: /policy, readOnly: true}
      volumes:
        # Only the job view, which is rebuilt from a snapshot and the log.
        - {name: data, emptyDir: {}}
        - {name: files, persistentVolumeClaim: {claimName: fairlane-files}}
        - {name: cache, persistentVolumeClaim: {claimName: fairlane-cache}}
        - name: policy
          secret:
            secretName: fairlane
            items: [{key: policy.toml, path: policy.toml}]
---
apiVersion: v1
kind: Service
metadata:
  name: fairlane-api
  labels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: api}
spec:
  selector: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fairlane-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: api}
