apiVersion: apps/v1
kind: Deployment
metadata:
  name: fairlane-worker
spec:
  # `replicas` is left to the autoscaler.
  strategy:
    # There may be no spare GPU for a surge.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: worker}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # On SIGTERM a worker hands its jobs back with their progress, which takes seconds.
      terminationGracePeriodSeconds: 30
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: fairlane
          args: [worker, --device, cuda, --probes, "0.0.0.0:8001"]
          envFrom:
            - configMapRef: {name: fairlane}
          env:
            - {name: TRITON_CACHE_DIR, value: /home/fairlane/.cache/triton}
          ports:
            - {name: probes, containerPort: 8001}
          # Half an hour, for a first download of the weights.
          startupProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            # The weights pass through the host's memory as they are loaded.
            requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: files, mountPath: /files}
            - {name: cache, mountPath: /home/fairlane/.cache}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: files, persistentVolumeClaim: {claimName: fairlane-files}}
        - {name: cache, persistentVolumeClaim: {claimName: fairlane-cache}}
