"""Finds the groups of pods and containers in the node's cgroup v2 tree."""

import os
import pathlib

from agent.cgroup import cgroup_paths

_DEPTH = 3  # the kubelet's --cgroup-root may put its group below others


class Tree:
    """Safe to share between threads: what it remembers is only ever replaced whole."""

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
        second = [each for group in first if not _uid(group) for each in _children(group)]
        self._pods = pods = {uid: group for group in first + second if (uid := _uid(group))}
        return pods


def populated(group: pathlib.Path) -> bool:
    """Whether a process is in it or below it."""
    try:
        return "populated 1" in (group / "cgroup.events").read_text()
    except OSError:
        return False


def _children(group: pathlib.Path) -> list[pathlib.Path]:
    try:
        with os.scandir(group) as entries:
            return [group / entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _uid(group: pathlib.Path) -> str:
    return cgroup_paths.of_path(group.name).pod_uid


def _containers(pod: pathlib.Path) -> dict[str, pathlib.Path]:
    return {key: group for group in _children(pod) for key in cgroup_paths.of_path(group.name).container_ids}


def _find_top(root: pathlib.Path) -> pathlib.Path | None:
    """The shallowest, since a container may hold a cluster of its own."""
    level = [root]
    for _ in range(_DEPTH):
        level = [child for group in level for child in _children(group)]
        found = [group for group in level if group.name.removesuffix(".slice").endswith("kubepods")]
        if found:  # a change of cgroup driver leaves an empty one behind
            return max(found, key=populated)
    return None
