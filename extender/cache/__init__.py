"""What is allocated and reserved on each node."""
