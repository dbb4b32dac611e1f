"""Reads what users write: quantities, YAML and misspelt words."""
