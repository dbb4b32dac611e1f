"""Keeps the policies of a running cluster in memory."""
