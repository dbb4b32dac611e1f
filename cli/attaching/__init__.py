"""What `attach` and `detach` do: they write holder pods, and wait for the agent's word."""
