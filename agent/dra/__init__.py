"""The node's part in Dynamic Resource Allocation: its ResourceSlice, and the kubelet's plugin."""
