"""The running webhook: its routes, its caches and its metrics. Start at `main`."""
