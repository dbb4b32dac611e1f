"""Reads policies from YAML, and prints them."""
