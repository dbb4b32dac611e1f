"""What all parts share: the three records, units, reason codes and the Kubernetes adapter."""
