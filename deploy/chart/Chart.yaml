apiVersion: v2
name: gpuslice
description: GPU sharing for Kubernetes. A container gets exactly its share of exactly its card.
type: application
version: 0.1.0
appVersion: 0.1.0
# No kubeVersion: the templates refuse an old cluster themselves, so that they can say why.
