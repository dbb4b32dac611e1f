# Online inference runs on A10 or L4 cards only, spread out so that one busy model slows few others.
apiVersion: v1
kind: ConfigMap
metadata:
  name: inference
  namespace: gpuslice-system
  labels: {gpuslice.io/policy: "true"}
data:
  policy.yaml: |
    apiVersion: gpuslice.io/v1
    kind: PlacementPolicy
    name: inference
    priority: 10
    match:
      namespaces: [serving]
      podLabels: {tier: online}
    require:
      models: [A10, L4]
    strategy: spread
    replicas: prefer-apart
