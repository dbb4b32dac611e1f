"""Measures the memory of a component of the local cluster, from the host."""

import contextlib
import pathlib
import re

from deploy.local import cluster


def resident_mib(local: cluster.Cluster, part: str, field: str = "VmRSS") -> int:
    """Sums the component's processes. Pages that gunicorn's two share count twice."""
    total = 0
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_text().split("\0")
            if part in words and any(str(local.processes.state.directory) in word for word in words):
                total += sum(map(int, re.findall(rf"{field}:\s+(\d+)", (process / "status").read_text())))
    return total // 1024
