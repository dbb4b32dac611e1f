apiVersion: v1
kind: Pod
metadata:
  name: train
  annotations:
    gpuslice.io/models: T4
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          gpuslice.io/memory: 12Gi
