# Batch jobs are evicted once they have been well over their share for a minute.
apiVersion: gpuslice.io/v1
kind: PlacementPolicy
name: batch
match:
  namespaces: [batch]
enforce: evict
tolerance: 256Mi
grace: 1m
---
# Tenants that do not trust each other get only cards whose driver refuses memory beyond the share.
apiVersion: gpuslice.io/v1
kind: PlacementPolicy
name: customers
match:
  namespaces: [customers]
require: {level: driver}
---
# On the serving pool, MPS caps each process's compute.
apiVersion: gpuslice.io/v1
kind: CardPolicy
name: capped
match:
  nodeLabels: {pool: serving}
mps: true
