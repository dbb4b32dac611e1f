"""What `nodes`, `pods` and `top` do. Start at `run`."""
