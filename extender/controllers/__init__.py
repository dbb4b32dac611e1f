"""What the leading replica does to running pods: it moves, resizes and evicts them on request."""
