# All of the vision team's namespaces can always get two cards, and may borrow up to six.
apiVersion: gpuslice.io/v1
kind: Queue
name: vision
match: {namespaceLabels: {team: vision}}
guarantee: {cards: 2}
limit: {cards: 6}
---
# Serving counts memory and compute, gets twice the spare room, and keeps what it borrows for an hour.
apiVersion: gpuslice.io/v1
kind: Queue
name: serving
priority: 10
match: {namespaces: [serving]}
guarantee: {memory: 48Gi, core: 200}
limit: {memory: 160Gi, core: 800}
weight: 2
minRuntime: 1h
