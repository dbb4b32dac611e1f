"""The scheduling cycle, which owns the extender's state. Start at `cycle`."""
