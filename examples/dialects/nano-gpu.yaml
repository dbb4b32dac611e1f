# A quarter of a T4.
apiVersion: v1
kind: Pod
metadata:
  name: nano-gpu
  annotations:
    gpuslice.io/models: T4
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          nano-gpu/gpu-percent: 25
