"""The running extender: its routes, watches, API writes and metrics. Start at `main`."""
