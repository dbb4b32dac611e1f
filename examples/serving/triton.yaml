# Triton has no limit of its own: each backend takes what its models need. Size the share for them, with a hard limit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 1
  selector:
    matchLabels: {app: triton}
  template:
    metadata:
      labels: {app: triton}
    spec:
      containers:
        - name: server
          image: tritonserver  # name NVIDIA's image, with your models in /models
          command: [tritonserver, --model-repository=/models]
          resources:
            limits:
              gpuslice.io/memory: 8Gi
