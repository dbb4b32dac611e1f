# gpuslice adds --gpu-memory-utilization to the args, to suit the share on whichever card it gets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
      annotations:
        gpuslice.io/frameworks: vllm
        gpuslice.io/replicas: prefer-apart
    spec:
      containers:
        - name: server
          image: vllm/vllm-openai:latest
          args: [Qwen/Qwen2.5-1.5B-Instruct, --max-model-len=8192]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits:
              gpuslice.io/memory: 20Gi
