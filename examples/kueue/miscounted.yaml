# Compute alone brings the same percent of memory, which Kueue cannot see.
apiVersion: v1
kind: Pod
metadata:
  name: render
  labels:
    kueue.x-k8s.io/queue-name: experiments
spec:
  containers:
    - name: main
      image: local/box:1
      resources:
        limits:
          gpuslice.io/core: 30
