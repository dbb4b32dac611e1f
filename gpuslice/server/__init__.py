"""What every long-running component needs: ports, probes, logs, metrics and loops."""
