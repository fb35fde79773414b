# Every pod mounts both, so they need a storage class that can be shared, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fairlane-files
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# Weights and compiled kernels. Without it, each new worker would download the model.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fairlane-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
