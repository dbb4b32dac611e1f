# Notebooks idle most of the time, so the development pool's T4s are granted more than once.
apiVersion: gpuslice.io/v1
kind: CardPolicy
name: notebooks
match:
  nodeLabels: {pool: dev}
  models: [T4]
reserve: 512Mi
overcommit: {memory: 1.25, core: 2.0}
maxContainers: 16
onUnhealthy: evict
---
# One card is never shared between tenants.
apiVersion: gpuslice.io/v1
kind: CardPolicy
name: confidential
priority: 10
match:
  uuids: [GPU-0b7e6c52-91d4-4f3a-8a25-c3d9e1f47b08]
oneNamespace: true
---
# A faulty card takes no new pods.
apiVersion: gpuslice.io/v1
kind: CardPolicy
name: repairs
withdraw: [GPU-c48a1d37-2e6f-4b95-b7d0-6a5f3e9c8d12]
