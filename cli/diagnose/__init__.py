"""What `gpuslice why` does: it finds why a pod waits, and what would let it run."""
