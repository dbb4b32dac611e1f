# Several containers on one card, each with a share of its own.
apiVersion: v1
kind: Pod
metadata:
  name: pipeline
  annotations:
    gpuslice.io/containers: together
    gpuslice.io/models: T4
spec:
  initContainers:
    # It ends before the others start, so it reuses their room: the pod holds 9Gi, not 17Gi.
    - name: compile
      image: local/box:1
      command: [sh, -c, "env; echo /dev/nvidia*"]
      resources:
        limits:
          gpuslice.io/memory: 8Gi
  containers:
    - name: model
      image: local/box:1
      resources:
        limits:
          gpuslice.io/percent: 50 # half the memory and half the compute
    - name: embed
      image: local/box:1
      resources:
        limits:
          gpuslice.io/memory: 1Gi
    # It asks for nothing, so it sees no card.
    - name: proxy
      image: local/box:1
