apiVersion: v1
kind: Pod
metadata:
  name: no-unit
  annotations:
    gpuslice.io/models: T4
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          gpuslice.io/memory: 4096
