# A quota of four 80Gi cards, which the namespace `default` can draw on.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: shared-cards
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: research
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [cpu, memory, gpuslice.io/memory, gpuslice.io/core]
      flavors:
        - name: shared-cards
          resources:
            - {name: cpu, nominalQuota: 64}
            - {name: memory, nominalQuota: 512Gi}
            - {name: gpuslice.io/memory, nominalQuota: 320Gi}
            - {name: gpuslice.io/core, nominalQuota: 400}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: experiments
  namespace: default
spec:
  clusterQueue: research
