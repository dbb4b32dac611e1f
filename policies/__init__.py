"""Policies: their schema, how they are read from ConfigMaps, and which one applies."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
