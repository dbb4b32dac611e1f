"""What all parts share: the records in annotations, units, reason codes and the Kubernetes adapter."""

from gpuslice import _moved as _moved
