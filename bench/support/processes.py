"""Measures the processes of the local cluster, from the host."""

import contextlib
import os
import pathlib
import re
from collections.abc import Iterator

from deploy.local import cluster

# By a word of its command line.
_PARTS = {
    "kube-apiserver": "apiserver",
    "etcd": "etcd",
    "kube-controller-manager": "controller-manager",
    "kube-scheduler": "scheduler",
    "kubelet": "kubelet",
    "containerd": "containerd",
    "extender": "extender",
    "webhook": "webhook",
    "bench.support.idle": "idle",
}


def resident_mib(local: cluster.Cluster, part: str, field: str = "VmRSS") -> int:
    """Sums the component's processes. Pages that gunicorn's two share count twice."""
    statuses = (text for words, text in _read(local, "status") if part in words)
    return sum(int(kib) for text in statuses for kib in re.findall(rf"{field}:\s+(\d+)", text)) // 1024


def cpu_seconds(local: cluster.Cluster) -> dict[str, float]:
    """By component, since it started."""
    found = {"benchmark": sum(os.times()[:2])}
    for words, text in _read(local, "stat"):
        if part := next(filter(None, (_PARTS.get(pathlib.Path(word).name) for word in words[:3])), None):
            ticks = sum(map(int, text.rpartition(")")[2].split()[11:13]))
            found[part] = found.get(part, 0) + ticks / os.sysconf("SC_CLK_TCK")
    return found


def cpu_ms_each(local: cluster.Cluster, before: dict[str, float], count: int) -> dict[str, float]:
    """What each component has used since `before`, for each of `count` pods."""
    used = {part: 1000 * (now - before.get(part, 0)) / count for part, now in cpu_seconds(local).items()}
    return {part: round(ms, 1) for part, ms in sorted(used.items()) if ms >= 0.05}


def _read(local: cluster.Cluster, name: str) -> Iterator[tuple[list[str], str]]:
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_text().split("\0")
            if any(str(local.processes.state.directory) in word for word in words):
                yield words, (process / name).read_text()
