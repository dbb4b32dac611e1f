# One container on two cards. Amounts are totals, so it gets 4Gi and 10% of each.
apiVersion: v1
kind: Pod
metadata:
  name: training
spec:
  containers:
    - name: trainer
      image: local/box:1
      resources:
        limits:
          gpuslice.io/cards: 2
          gpuslice.io/memory: 8Gi
          gpuslice.io/core: 20
