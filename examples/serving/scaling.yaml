# KEDA adds a replica to the Deployment `chat` for each 20% of a card's compute that its pods use together.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
spec:
  scaleTargetRef: {name: chat}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(gpuslice_container_compute_used_ratio{namespace="default", pod=~"chat-.*"})
        threshold: "0.2"
