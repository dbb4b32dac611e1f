# 1024 MiB of one card.
apiVersion: v1
kind: Pod
metadata:
  name: volcano-gpu-share
spec:
  schedulerName: volcano
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          volcano.sh/gpu-memory: 1024
