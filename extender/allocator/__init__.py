"""Finds a node and cards for one pod, or says why there are none."""
