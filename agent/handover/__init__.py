"""Hands cards to containers in the way that this node's container runtime needs. See modes.py."""
