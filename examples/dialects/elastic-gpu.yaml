# A fifth of a card's compute, and 512 MiB.
apiVersion: v1
kind: Pod
metadata:
  name: elastic-gpu
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          elasticgpu.io/gpu-core: 20
          elasticgpu.io/gpu-memory: 512
