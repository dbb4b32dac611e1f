"""Benchmarks: `python -m bench NAME ARGS`. Each module here that has a click `command` is one."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
