"""One module for each command that runs inside one of gpuslice's pods."""
