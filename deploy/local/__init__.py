"""A real Kubernetes cluster on this machine, with no Docker and no image registry. Start at `cluster`."""
