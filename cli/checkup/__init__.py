"""What `gpuslice doctor` does: `gathering` reads the facts, and pure checks judge them.

Only `probing`, for --probe, changes the cluster.
"""
