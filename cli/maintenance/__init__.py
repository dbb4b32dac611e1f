"""What `cordon`, `uncordon`, `drain`, `defrag` and `resize` do."""
