"""The node's side: finds the cards and hands each container its placement."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
