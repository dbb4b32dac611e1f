"""What `gpuslice doctor` does: `collect` reads the facts, and the other modules check them."""
