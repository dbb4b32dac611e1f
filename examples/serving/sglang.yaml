# gpuslice adds --mem-fraction-static. Without a hard limit or MPS, SGLang gets less than its share beside neighbours.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 1
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang}
      annotations:
        gpuslice.io/frameworks: sglang
    spec:
      containers:
        - name: server
          image: lmsysorg/sglang:latest
          command: [python3, -m, sglang.launch_server]
          args: [--model-path=Qwen/Qwen2.5-1.5B-Instruct, --host=0.0.0.0]
          resources:
            limits:
              gpuslice.io/memory: 20Gi
