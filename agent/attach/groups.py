"""Finds a container's cgroup and what is in it.

It walks the mount, as the paths in /proc/PID/cgroup are relative to the reader's cgroup namespace.
"""

import errno
import os
from pathlib import Path

from agent.cgroup import cgroup_paths

_DEPTH = 8
# Removed meanwhile, or threaded, in which case a group above lists its processes.
_NO_LIST = (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP)


def locate(top: Path, container_id: str, pod_uid: str) -> Path | None:
    """The shallowest group of that name with a process in it. One in the pod's group comes first."""
    podless = None
    level = [top]
    for _ in range(_DEPTH):
        children = [child for group in level for child in _children(group)]
        level = []
        for group in children:
            place = cgroup_paths.of_path(str(group.relative_to(top)))
            # Containers and the node's users can name the groups below their own as they like.
            if place.pod_uid not in ("", pod_uid) or group.name == "user.slice":
                continue
            if not place.container_ids:
                level.append(group)
            elif place.container_ids == (container_id,) and pids(group):
                if place.pod_uid:
                    return group
                podless = podless or group
    return podless


def subtree(group: Path) -> list[Path]:
    """The group and those below it, parents first."""
    found = [group]
    for each in found:
        found.extend(_children(each))
    return found


def pids(group: Path) -> set[int]:
    """The processes in the group and below it."""
    found: set[int] = set()
    for each in subtree(group):
        try:
            found.update(map(int, (each / "cgroup.procs").read_bytes().split()))
        except OSError as error:
            if error.errno not in _NO_LIST:
                raise
    return found - {0}  # stands for those outside our PID namespace


def _children(group: Path) -> list[Path]:
    try:
        with os.scandir(group) as entries:
            return [group / entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:  # any other failure must not pass for a container that has ended
        return []
