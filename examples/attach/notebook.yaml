# It starts with the driver's libraries and no card: kubectl gpuslice attach notebook --memory 4Gi --for 2h
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  annotations:
    gpuslice.io/attachable: "true"
spec:
  containers:
    - name: jupyter
      image: local/box:1
