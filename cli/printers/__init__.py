"""Formats tables, amounts and text for a terminal."""
