# The least you can ask: some memory of any card. It reserves no compute.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
spec:
  containers:
    - name: jupyter
      image: local/box:1
      resources:
        limits:
          gpuslice.io/memory: 2Gi
