"""Finds the cgroups of pods and containers, and the processes in them.

It walks the mount, as the paths in /proc/PID/cgroup are relative to the reader's cgroup namespace.
"""

import errno
import os
import pathlib

from agent.cgroup import cgroup_paths

_TOP_DEPTH = 3  # the kubelet's --cgroup-root may put its group below others
_CONTAINER_DEPTH = 8
# Removed meanwhile, or threaded, in which case a group above lists its processes.
_NO_LIST = (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP)


class Tree:
    """A cgroup v2 tree. Threads may share it, as what it remembers is only ever replaced whole."""

    def __init__(self, root: pathlib.Path) -> None:
        self.root = root
        self._top: pathlib.Path | None = None
        self._pods: dict[str, pathlib.Path] = {}

    def top(self) -> pathlib.Path | None:
        """The group that holds all pods."""
        if not (self._top and self._top.is_dir()):
            self._top = _find_top(self.root)
        return self._top

    def containers(self, pod_uid: str) -> dict[str, pathlib.Path]:
        """By container ID. The pod's sandbox is among them."""
        pod = self._pods.get(pod_uid) or self._scan().get(pod_uid)
        return _containers(pod) if pod else {}

    def all_containers(self) -> dict[str, pathlib.Path]:
        return {key: group for pod in self._scan().values() for key, group in _containers(pod).items()}

    def _scan(self) -> dict[str, pathlib.Path]:
        """Guaranteed pods are right under the top, and the others under a group for their class."""
        top = self.top()
        first = _children(top) if top else []
        second = [child for group in first if not _uid(group) for child in _children(group)]
        self._pods = pods = {uid: group for group in first + second if (uid := _uid(group))}
        return pods


def populated(group: pathlib.Path) -> bool:
    """Whether a process is in it or below it."""
    try:
        return "populated 1" in (group / "cgroup.events").read_text()
    except OSError:
        return False


def locate(top: pathlib.Path, container_id: str, pod_uid: str) -> pathlib.Path | None:
    """The shallowest group of that name with a process in it. One in the pod's group comes first."""
    podless = None
    level = [top]
    for _ in range(_CONTAINER_DEPTH):
        children = [child for group in level for child in _children(group, strict=True)]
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


def subtree(group: pathlib.Path) -> list[pathlib.Path]:
    """The group and those below it, parents first."""
    found = [group]
    for parent in found:
        found.extend(_children(parent, strict=True))
    return found


def pids(group: pathlib.Path) -> set[int]:
    """The processes in the group and below it."""
    found: set[int] = set()
    for member in subtree(group):
        try:
            found.update(map(int, (member / "cgroup.procs").read_bytes().split()))
        except OSError as error:
            if error.errno not in _NO_LIST:
                raise
    return found - {0}  # stands for those outside our PID namespace


def _children(group: pathlib.Path, *, strict: bool = False) -> list[pathlib.Path]:
    """Attaching is `strict`: a group that cannot be read must not pass for a container that has ended."""
    try:
        with os.scandir(group) as entries:
            return [group / entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        if strict and error.errno != errno.ENOENT:
            raise
        return []


def _uid(group: pathlib.Path) -> str:
    return cgroup_paths.of_path(group.name).pod_uid


def _containers(pod: pathlib.Path) -> dict[str, pathlib.Path]:
    return {key: group for group in _children(pod) for key in cgroup_paths.of_path(group.name).container_ids}


def _find_top(root: pathlib.Path) -> pathlib.Path | None:
    """The shallowest, since a container may hold a cluster of its own."""
    level = [root]
    for _ in range(_TOP_DEPTH):
        level = [child for group in level for child in _children(group)]
        found = [group for group in level if group.name.removesuffix(".slice").endswith("kubepods")]
        if found:  # a change of cgroup driver leaves an empty one behind
            return max(found, key=populated)
    return None
