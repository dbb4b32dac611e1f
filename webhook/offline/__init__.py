"""Admission without a cluster, for `gpuslice explain` and the policy preview."""
