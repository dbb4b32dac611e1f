# Kueue starts it once 40Gi and 50% of compute are free in the queue.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
  labels:
    kueue.x-k8s.io/queue-name: experiments
spec:
  parallelism: 2
  completions: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: local/box:1
          command: [sleep, "60"]
          resources:
            limits:
              gpuslice.io/memory: 20Gi
              gpuslice.io/core: 25
