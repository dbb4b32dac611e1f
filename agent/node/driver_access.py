"""Tells whether this container can still reach the driver, without opening it."""

import os
import pathlib

from agent.model import container_edits


def can_open(root: pathlib.Path) -> bool:
    """Where NVIDIA's runtime is in mode `legacy`, `systemctl daemon-reload` takes the devices away."""
    return os.access(root / container_edits.CONTROL[1:], os.R_OK | os.W_OK)
