"""What a ResourceClaim asks of gpuslice, and how a placement is written in it."""
