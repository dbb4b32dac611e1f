"""The pods that filter refused, kept so that freed room goes to them in order, and kube-scheduler is told.

kube-scheduler does not hear of room made by a policy edit or an expired reservation. It may also hear of a
deleted pod before the ledger does, and the head of its queue would then lose its turn.
"""

import dataclasses
import functools

import numpy as np

from extender.allocator import allocate, snapshots
from extender.framework import node_arrays, pod_requests
from gpuslice.api import objects
from policies.api import policy_set

# By default the scheduler retries each pod within 5.5 minutes, so after this it is not waiting on us.
FORGET_SECONDS = 600.0

Rank = tuple[int, str, int]  # lower goes first: minus the priority, the second of creation, order of arrival


@dataclasses.dataclass
class WaitingPod:
    pod: objects.Pod
    reason: str  # the code of what stopped it on the node that came nearest
    refused_at: float
    rows: node_arrays.Indexes  # the nodes that it may go to; their names would take ten times the memory
    tried_under: tuple[int, policy_set.PolicySet]  # the ledger's `room_version`, and the policies
    rank: Rank = (0, "", 0)
    request: pod_requests.Request | None = None

    @functools.cached_property
    def _nodes_key(self) -> int:
        return hash(self.rows.tobytes())

    def node_with_room(self, snapshot: snapshots.Snapshot, misfits: set[object]) -> str | None:
        """`misfits` holds the cases that are known not to fit, as many waiting pods are alike."""
        fleet, rows = snapshot.ledger.fleet(), self.rows
        try:
            self.request = snapshot.resolve(self.pod, self.request)
            case = (snapshot, demand := snapshot.demand(self.pod, self.request), self._nodes_key)
            if case in misfits:
                return None
            if (
                node_arrays.UNKNOWN_NODE in rows
            ):  # a node that kube-scheduler knew first may have any row by now
                rows = np.arange(len(fleet.nodes))
            best = allocate.cheapest(snapshot.costs(demand, rows, quick=True))
        except pod_requests.Unplaceable:
            return None
        if best is None:
            misfits.add(case)
        return None if best is None else fleet.names[rows[best]]
