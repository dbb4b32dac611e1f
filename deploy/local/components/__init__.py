"""Starts the control plane, the nodes and gpuslice itself."""
