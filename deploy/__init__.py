"""How gpuslice gets onto a cluster, and the local cluster that runs it without GPUs."""
