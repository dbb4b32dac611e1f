"""Talks to this node's kubelet, and to the API server about this node's pods."""
