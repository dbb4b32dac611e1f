"""Gives a running container the cards of its attach pods, and takes them back."""
