"""Finds the container of a process, from the name of its cgroup.

Every runtime names the group after the container's ID, inside one that the kubelet names after the pod:

    /kubepods/burstable/podUID/ID                                       cgroupfs
    /kubepods.slice/.../kubepods-podUID.slice/cri-containerd-ID.scope   systemd; also crio- and docker-
"""

import functools
import pathlib
import re
from typing import NamedTuple

PROC = pathlib.Path("/proc")

# systemd writes a UID with underscores, and a static pod's UID is a hash.
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])")
_CONTAINER = re.compile(r"(?<![0-9a-f])(?<!conmon-)[0-9a-f]{64}(?![0-9a-f])")


class Place(NamedTuple):
    pod_uid: str = ""  # empty where the kubelet keeps no group for each pod
    container_ids: tuple[str, ...] = ()  # outermost first: a node or a container may hold containers


@functools.lru_cache(maxsize=1024)
def parse(membership: str) -> Place:
    """From the text of /proc/PID/cgroup. On cgroup v1 some hierarchies stop short of the container."""
    places = (of_path(line.split(":", 2)[-1]) for line in membership.splitlines())
    return max(places, key=lambda place: (bool(place.pod_uid), len(place.container_ids)), default=Place())


def of_path(path: str) -> Place:
    """A container can name the groups below its own, so those are never trusted over it."""
    if pod := _POD.search(path):
        return Place(pod[1].replace("_", "-"), tuple(_CONTAINER.findall(path, pod.end())[:1]))
    return Place("", tuple(_CONTAINER.findall(path)))


def of_process(pid: int, proc: pathlib.Path = PROC) -> Place | None:
    """None if the process has ended, or is in a PID namespace that the agent cannot see."""
    membership = read(pid, "cgroup", proc)
    return None if membership is None else parse(membership.decode(errors="replace"))


def state_and_start(pid: int) -> tuple[str, str]:
    """Both are empty if it has ended. The start time tells a process from a later one with the same ID."""
    fields = (read(pid, "stat") or b"").rpartition(b")")[2].decode().split()
    return (fields[0], fields[19]) if fields else ("", "")


def read(pid: int, name: str, proc: pathlib.Path = PROC) -> bytes | None:
    try:
        with open(f"{proc}/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 - a Path is slow here
            return file.read()
    except OSError:
        return None
