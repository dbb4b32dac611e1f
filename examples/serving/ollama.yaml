# Ollama loads models for as long as the card has free memory. One at a time keeps it to the size of the largest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ollama
spec:
  replicas: 1
  selector:
    matchLabels: {app: ollama}
  template:
    metadata:
      labels: {app: ollama}
    spec:
      containers:
        - name: server
          image: ollama/ollama:latest
          env:
            - {name: OLLAMA_MAX_LOADED_MODELS, value: "1"}
            - {name: OLLAMA_NUM_PARALLEL, value: "1"}
          resources:
            limits:
              gpuslice.io/memory: 12Gi
