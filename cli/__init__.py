"""The `gpuslice` command."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
