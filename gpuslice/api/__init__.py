"""The names and records that gpuslice puts on Kubernetes objects, and the fields that it reads."""
