# 2 GiB of one card.
apiVersion: v1
kind: Pod
metadata:
  name: gpushare
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          aliyun.com/gpu-mem: 2
