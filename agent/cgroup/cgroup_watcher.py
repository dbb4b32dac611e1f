"""Finds the cgroup of a starting container, seconds before the pod's status names it.

The kubelet starts a pod's containers one by one, after its sandbox. So the next group to appear in
the pod's is that of the container just announced, unless that one fails to start.
"""

import pathlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from agent.cgroup import cgroup_tree
from agent.model import allocations
from gpuslice.server import loops

_POLL_SECONDS = 0.05  # less than a program takes to start and make a CUDA context
_WAIT_SECONDS = 60.0


class Found(NamedTuple):
    grant: allocations.Grant
    container_id: str
    group: pathlib.Path


class _Expected(NamedTuple):
    grant: allocations.Grant
    earlier: frozenset[str]
    deadline: float


class Watcher:
    """Runs its loop only while a container is expected."""

    def __init__(
        self, tree: cgroup_tree.Tree, report: Callable[[Found], None], clock: Callable[[], float]
    ) -> None:
        self._tree = tree
        self._report = report
        self._clock = clock
        self._lock = threading.Lock()  # never held while reporting
        self._expected: dict[str, _Expected] = {}
        self._found: list[Found] = []
        self._idle = threading.Event()
        self._idle.set()

    def expect(self, grant: allocations.Grant) -> None:
        with self._lock:
            groups = self._tree.containers(grant.uid)
            self._collect(grant.uid, groups)  # what is there by now belongs to the one before
            self._expected[grant.uid] = _Expected(grant, frozenset(groups), self._clock() + _WAIT_SECONDS)
            if self._idle.is_set():
                self._idle = threading.Event()
                loops.Loop("new-cgroups", self._step, self._idle, _POLL_SECONDS).start()

    def stop(self) -> None:
        self._idle.set()

    def _step(self) -> None:
        with self._lock:
            for uid in list(self._expected):
                self._collect(uid, self._tree.containers(uid))
            if not self._found and not self._expected:
                self._idle.set()
                return
        while self._found:  # one at a time, so that an error loses no other
            self._report(self._found.pop(0))

    def _collect(self, uid: str, groups: dict[str, pathlib.Path]) -> None:
        if not (expected := self._expected.get(uid)):
            return
        new = [Found(expected.grant, key, groups[key]) for key in groups.keys() - expected.earlier]
        self._found += new
        if new or self._clock() >= expected.deadline:
            del self._expected[uid]
