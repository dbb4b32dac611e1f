apiVersion: v1
kind: ConfigMap
metadata:
  name: small-shares
  namespace: gpuslice-system
  labels: {gpuslice.io/policy: "true"}
data:
  policy.yaml: |
    apiVersion: gpuslice.io/v1
    kind: PlacementPolicy
    name: small-shares
    match: {namespaces: [default]}
    limits: {memory: 8Gi}
