"""What `attach` and `detach` do: they write attach pods, and wait for the agent to act."""
