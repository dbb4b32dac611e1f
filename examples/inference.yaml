# Three replicas, each with 6Gi and 30% of the compute of an A10. "A10" does not match an A100.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 3
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
      annotations:
        gpuslice.io/models: A10
    spec:
      containers:
        - name: server
          image: local/box:1
          resources:
            limits:
              gpuslice.io/memory: 6Gi
              gpuslice.io/core: 30
