"""The values and interfaces that the agent's packages share. Nothing here does I/O."""
