# Six blocks of 256 MiB, and 10% of compute.
apiVersion: v1
kind: Pod
metadata:
  name: gpu-manager
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          tencent.com/vcuda-core: 10
          tencent.com/vcuda-memory: 6
