"""What `soak` is made of: the load, the faults, a proxy that breaks calls, and the checker."""
