"""The soak's parts: the load, the faults, a proxy that breaks calls, and the checker."""
