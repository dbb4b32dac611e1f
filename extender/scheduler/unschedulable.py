"""The pods that filter refused. Room made by a policy edit or an expired hold wakes nothing in the
scheduler, and it may hear of a deleted pod before the ledger does, so the extender must tell it."""

import dataclasses
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from extender.allocator import allocate, snapshots
from extender.cache import nominations
from extender.framework import node_arrays, pod_requests
from gpuslice.api import objects
from policies.api import policy_set

# By default the scheduler retries each pod within 5.5 minutes, so after this it is not waiting on us.
FORGET_SECONDS = 600.0
_MOST_SAID = 5000


@dataclasses.dataclass
class _Entry:
    pod: objects.Pod
    rows: node_arrays.Indexes
    refused_at: float
    judged_under: tuple[int, policy_set.PolicySet]
    reason: str


class Room:
    """`enter` and `leave` are called with the lock held. `ready` takes it for one pod at a time."""

    def __init__(
        self, planner: snapshots.Planner, kept: nominations.Nominations, lock: threading.RLock
    ) -> None:
        self._planner = planner
        self._ledger = planner.ledger
        self._policies = planner.policies
        self._nominations = kept
        self._lock = lock
        self._entries: dict[str, _Entry] = {}
        self._said: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, uid: str) -> bool:
        return uid in self._entries

    def enter(
        self,
        pod: objects.Pod,
        nodes: Sequence[str],
        policies: policy_set.PolicySet,
        now: float,
        reason: str = "other",
    ) -> None:
        rows = self._ledger.fleet().rows(nodes)
        self._entries[pod.metadata.uid] = _Entry(
            pod, rows, now, (self._ledger.room_version, policies), reason
        )

    def reasons(self) -> dict[str, str]:
        """By UID, the code of what stops each pod on the node that came nearest."""
        with self._lock:
            return {uid: entry.reason for uid, entry in self._entries.items()}

    def is_news(self, uid: str, text: str) -> bool:
        """Whether this differs from what was last said of the pod, which is tried again every few seconds."""
        with self._lock:
            before, self._said[uid] = self._said.pop(uid, None), text
            if len(self._said) > _MOST_SAID:
                del self._said[next(iter(self._said))]
        return text != before

    def leave(self, uid: str) -> None:
        self._entries.pop(uid, None)

    def ready(self, now: float) -> Iterator[objects.Pod]:
        """Yields each pod that has come to fit. If waking it fails, the scheduler retries it in time."""
        with self._lock:
            entries = list(self._entries.items())
        for uid, entry in entries:
            with self._lock:
                state = (self._ledger.room_version, self._policies())
                fits = self._entries.get(uid) is entry and entry.judged_under != state and self._fits(entry)
            if fits:
                yield entry.pod
            entry.judged_under = state
            with self._lock:
                if (fits or now - entry.refused_at > FORGET_SECONDS) and self._entries.get(uid) is entry:
                    self.leave(uid)

    def _fits(self, entry: _Entry) -> bool:
        if entry.pod.metadata.uid in self._ledger.claims:  # an unanswered Binding comes first
            return False
        fleet = self._ledger.fleet()
        # A node that the scheduler knew before the ledger did may have any row by now.
        rows = np.arange(len(fleet.nodes)) if node_arrays.UNKNOWN_NODE in entry.rows else entry.rows
        try:
            with self._nominations.usable_by(entry.pod.metadata.uid):
                cost = self._planner.costs(self._planner.demand(entry.pod), rows, quick=True)
        except pod_requests.Unplaceable:
            return False
        return allocate.cheapest(cost) is not None
