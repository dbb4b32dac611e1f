"""The admission webhook, which turns any kind of GPU request into the pod's intent."""

import gpuslice as gpuslice  # It keeps the old names of modules importable.
