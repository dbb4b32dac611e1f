# 2000 MiB and 15% of compute on one card.
apiVersion: v1
kind: Pod
metadata:
  name: volcano-vgpu
spec:
  schedulerName: volcano
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          volcano.sh/vgpu-number: 1
          volcano.sh/vgpu-memory: 2000
          volcano.sh/vgpu-cores: 15
