# Every research namespace gets the same allowance, and its CPU-only pods stay out of the cards' way.
apiVersion: gpuslice.io/v1
kind: PlacementPolicy
name: research
match:
  namespaceLabels: {team: research}
defaults: {core: 10}
limits: {memory: 20Gi, core: 200, cards: 2}
quota: {memory: 80Gi, core: 400}
require:
  excludeModels: [H100]
  minMemory: 16Gi
  maxMemory: 48Gi
  excludeUuids: [GPU-5f1c2a9e-7b34-4d60-9c1a-2e8f0b6d4a71]
cpuOnlyPods: true
idle: {below: 10%, for: 2h, action: evict}
---
# Benchmarks get the cards that are kept for them, with no two containers on one card.
apiVersion: gpuslice.io/v1
kind: PlacementPolicy
name: benchmarks
priority: 20
match:
  namespaces: [benchmarks]
require:
  uuids: [GPU-5f1c2a9e-7b34-4d60-9c1a-2e8f0b6d4a71]
containers: apart
