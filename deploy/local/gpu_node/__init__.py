"""Makes the node of the real kubelet look like one that has NVIDIA cards."""
