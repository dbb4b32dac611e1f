# A quarter of an A100's memory.
apiVersion: v1
kind: Pod
metadata:
  name: kai
  annotations:
    gpu-fraction: "0.25"
    gpuslice.io/models: A100
spec:
  schedulerName: kai-scheduler
  containers:
    - name: main
      image: local/box:1
