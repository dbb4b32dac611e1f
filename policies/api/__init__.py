"""What a policy may say, and which policy applies to a pod or a card. Nothing here does I/O."""
