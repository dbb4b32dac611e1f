"""Scheduling: chooses a node and cards for each intent, and keeps the ledger."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
