"""Runs the cluster's processes in namespaces and cgroups of their own."""
