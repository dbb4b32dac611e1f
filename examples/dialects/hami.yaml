# 3000 MiB and 10% of compute on each of two A10 cards.
apiVersion: v1
kind: Pod
metadata:
  name: hami
  annotations:
    nvidia.com/use-gputype: A10
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          nvidia.com/gpu: 2
          nvidia.com/gpumem: 3000
          nvidia.com/gpucores: 10
