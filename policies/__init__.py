"""Policies: their schema, how they are read from ConfigMaps, and which one applies."""
