"""Shares that are hard to combine. kube-scheduler takes one pod at a time, so filter must be quick."""

import math
from collections.abc import Callable, Sequence

import cachetools

from extender.allocator import allocate, snapshots
from extender.framework import pod_requests
from extender.scheduler import scheduling_queue
from gpuslice.api import reasons

# A pod whose search gave up gets only short ones for this long.
PAUSE_SECONDS = 300.0
# For `sys.setswitchinterval`. Beside a search, a filter waits this long at each of its many array operations.
SWITCH_SECONDS = 0.001


class LongSearches:
    """If they are `deferred`, filter refuses after a short search, and the pod is tried again after the long
    one. Not thread-safe.
    """

    def __init__(self, live: snapshots.Snapshot, *, deferred: bool) -> None:
        self._deferred = deferred
        self._found: allocate.Searches = {}
        live.searches = self._found if deferred else None
        # By UID, of the pods that have had a long search: until when they get no other.
        self._paused = cachetools.FIFOCache[str, float](scheduling_queue.MOST_REMEMBERED)
        self.due: dict[str, tuple[pod_requests.Request, Sequence[str]]] = {}  # by UID, until it is done

    def only_short(self, uid: str, now: float) -> bool:
        return self._deferred or self._is_paused(uid, now)

    def awaits_first(self, uid: str) -> bool:
        """On a busy cluster some node is undecided at each filter, so later searches hold nothing up."""
        return uid in self.due and uid not in self._paused

    def note_undecided(self, request: pod_requests.Request, nodes: Sequence[str], now: float) -> None:
        uid = request.pod.metadata.uid
        if self._is_paused(uid, now):
            return
        if self._deferred:
            self.due[uid] = request, nodes
        else:
            self._paused[uid] = now + PAUSE_SECONDS

    def begin(self, uid: str, snapshot: snapshots.Snapshot) -> Callable[[], bool]:
        """A search that needs no lock, and says whether it has decided."""
        fork, (request, nodes) = snapshot.fork(), self.due[uid]

        def search() -> bool:
            evaluation = fork.evaluate(request.demand, nodes)
            return bool(evaluation.best()) or reasons.Reason.TOO_COMPLEX not in evaluation.explain().values()

        return search

    def end(self, uid: str, now: float, *, decided: bool) -> None:
        if self.due.pop(uid, None):
            self._paused[uid] = -math.inf if decided else now + PAUSE_SECONDS

    def forget(self, uid: str) -> None:
        for known in (self.due, self._paused):
            known.pop(uid, None)

    def forget_node(self, name: str) -> None:
        for by_node in list(self._found.values()):  # a search may be adding to it
            by_node.pop(name, None)

    def _is_paused(self, uid: str, now: float) -> bool:
        return now < self._paused.get(uid, -math.inf)
