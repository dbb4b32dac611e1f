# An attachment as YAML, for a notebook that runs. The webhook adds the image, the owner and the node.
apiVersion: v1
kind: Pod
metadata:
  name: notebook-gpu
  annotations:
    gpuslice.io/attach-to: notebook
    gpuslice.io/attach-container: jupyter
spec:
  activeDeadlineSeconds: 7200
  terminationGracePeriodSeconds: 1
  containers:
    - name: holder
      resources:
        limits:
          gpuslice.io/memory: 4Gi
