"""Decides how a new pod is changed. Start at `admission`."""
