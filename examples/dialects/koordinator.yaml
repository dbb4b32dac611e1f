# 2 GiB and 20% of compute in all, over two cards.
apiVersion: v1
kind: Pod
metadata:
  name: koordinator
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          koordinator.sh/gpu.shared: 2
          koordinator.sh/gpu-memory: 2Gi
          koordinator.sh/gpu-core: 20
