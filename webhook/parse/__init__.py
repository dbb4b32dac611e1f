"""Reads what a pod asks for, however it is written. Start at `pod_request`."""
