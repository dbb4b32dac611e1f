"""Pods and nodes in the form that scheduling works on."""
