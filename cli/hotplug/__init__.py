"""What `attach` and `detach` do: they create or annotate attach pods, and wait for the agent to act."""
