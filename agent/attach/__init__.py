"""Gives a running container the cards of its holders, and takes them back."""
