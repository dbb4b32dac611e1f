"""The loops that publish what the node has and watch what its containers use."""
