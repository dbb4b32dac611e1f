"""Cards that exist only in a file, for machines without a GPU."""
