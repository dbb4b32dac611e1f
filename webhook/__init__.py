"""Admission: turns any way of asking for a GPU into one intent per container."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
