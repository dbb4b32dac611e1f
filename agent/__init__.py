"""The node's side: finds the cards and hands each container its placement."""
