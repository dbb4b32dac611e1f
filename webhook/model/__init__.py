"""The pods that admission reads, and the patches and refusals with which it answers."""
