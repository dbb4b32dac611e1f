"""Finds the cgroups of containers, and the processes in them."""
