"""Connects to a cluster, and reads who has which card."""
