"""Reads what a pod requests, however it is written. Start at `pod_request`."""
