"""Catches the cgroup of a starting container, seconds before the pod's status names it.

The kubelet starts a pod's containers one by one, after its sandbox. So the next group to appear in
the pod's is that of the container just announced, unless that one fails to start.
"""

import logging
import pathlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from agent.cgroup import cgroup_tree
from agent.model import allocations

log = logging.getLogger(__name__)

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
    """Has a thread only while a container is expected."""

    def __init__(
        self, tree: cgroup_tree.Tree, report: Callable[[Found], None], clock: Callable[[], float]
    ) -> None:
        self._tree = tree
        self._report = report
        self._clock = clock
        self._lock = threading.Lock()  # never held while reporting
        self._expected: dict[str, _Expected] = {}
        self._found: list[Found] = []
        self._watching = False
        self._stopped = threading.Event()

    def expect(self, grant: allocations.Grant) -> None:
        with self._lock:
            groups = self._tree.containers(grant.uid)
            self._collect(grant.uid, groups)  # what is there by now belongs to the one before
            self._expected[grant.uid] = _Expected(grant, frozenset(groups), self._clock() + _WAIT_SECONDS)
            if not self._watching:
                threading.Thread(target=self._watch, name="new-cgroups", daemon=True).start()
                self._watching = True

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            with self._lock:
                for uid in list(self._expected):
                    self._collect(uid, self._tree.containers(uid))
                found, self._found = self._found, []
                if not found and not self._expected:
                    self._watching = False
                    return
            for each in found:
                try:
                    self._report(each)
                except Exception:
                    log.exception("cannot limit the new cgroup %s", each.group)

    def _collect(self, uid: str, groups: dict[str, pathlib.Path]) -> None:
        if not (expected := self._expected.get(uid)):
            return
        new = [Found(expected.grant, key, groups[key]) for key in groups.keys() - expected.earlier]
        self._found += new
        if new or self._clock() >= expected.deadline:
            del self._expected[uid]
