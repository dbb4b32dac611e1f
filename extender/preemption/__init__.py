"""Chooses the pods to evict, or the room to keep, so that a waiting pod or gang fits."""
