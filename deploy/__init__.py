"""How gpuslice gets onto a cluster, and the local cluster that runs it without GPUs."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
