# Two pods with 1Gi each, of which one takes three times that. use-gpu stands in for a program on a simulated card.
apiVersion: v1
kind: ConfigMap
metadata:
  name: strict
  namespace: gpuslice-system
  labels: {gpuslice.io/policy: "true"}
data:
  policy.yaml: |
    apiVersion: gpuslice.io/v1
    kind: PlacementPolicy
    name: strict
    match: {podLabels: {example: enforcement}}
    enforce: evict
    grace: 3s
---
apiVersion: v1
kind: Pod
metadata:
  name: greedy
  labels: {example: enforcement}
spec:
  containers:
    - name: main
      image: local/box:1
      command: [use-gpu, "3072"]
      resources:
        limits:
          gpuslice.io/memory: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: modest
  labels: {example: enforcement}
spec:
  containers:
    - name: main
      image: local/box:1
      command: [use-gpu, "900"]
      resources:
        limits:
          gpuslice.io/memory: 1Gi
