"""Works out the limits and variables with which a container starts."""
