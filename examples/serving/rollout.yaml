# On a full cluster there is no room for an extra pod, so an old one must go before a new one comes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: full
spec:
  replicas: 4
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: full}
  template:
    metadata:
      labels: {app: full}
      annotations:
        gpuslice.io/frameworks: vllm
        gpuslice.io/replicas: apart
    spec:
      containers:
        - name: server
          image: vllm/vllm-openai:latest
          args: [Qwen/Qwen2.5-1.5B-Instruct]
          resources:
            limits:
              gpuslice.io/memory: 20Gi
