"""Answers the kubelet's device plugin calls. Start at `allocate`."""
