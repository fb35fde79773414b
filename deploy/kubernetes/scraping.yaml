apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: fairlane-api
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fairlane, app.kubernetes.io/component: api}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: fairlane, key: metrics-key}
