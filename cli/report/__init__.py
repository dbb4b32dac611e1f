"""Reads from Prometheus who was granted and who used the cards, and prints it."""
