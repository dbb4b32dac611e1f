apiVersion: v1
kind: Pod
metadata:
  name: chat
  annotations:
    gpuslice.io/models: T4
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: local/box:1
      command: [use-gpu, "6144"]  # pretends to use 6Gi of its simulated card
      resources:
        limits:
          gpuslice.io/memory: 10Gi
          gpuslice.io/core: 30
