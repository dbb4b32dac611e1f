"""The pods that filter refused, kept so that the extender can tell kube-scheduler when they would fit.

kube-scheduler does not hear of room made by a policy edit or an expired reservation, and it may hear of a
deleted pod before the ledger does.
"""

import dataclasses

import numpy as np

from extender.allocator import allocate, snapshots
from extender.framework import node_arrays, pod_requests
from gpuslice.api import objects
from policies.api import policy_set

# By default the scheduler retries each pod within 5.5 minutes, so after this it is not waiting on us.
FORGET_SECONDS = 600.0


@dataclasses.dataclass
class WaitingPod:
    pod: objects.Pod
    reason: str  # the code of what stopped it on the node that came nearest
    refused_at: float
    rows: node_arrays.Indexes  # the nodes that it may go to; their names would take ten times the memory
    tried_under: tuple[int, policy_set.PolicySet]  # the ledger's `room_version`, and the policies

    def has_come_to_fit(self, snapshot: snapshots.Snapshot) -> bool:
        """Tries the pod again only if room was made or the policies were edited since the last time."""
        state = (snapshot.ledger.room_version, snapshot.policies())
        if state != self.tried_under and self._fits(snapshot):
            return True
        self.tried_under = state
        return False

    def _fits(self, snapshot: snapshots.Snapshot) -> bool:
        uid, rows = self.pod.metadata.uid, self.rows
        if node_arrays.UNKNOWN_NODE in rows:  # a node that kube-scheduler knew first may have any row by now
            rows = np.arange(len(snapshot.ledger.fleet().nodes))
        try:
            demand = snapshot.demand(self.pod)
            if allocate.cheapest(snapshot.costs(demand, rows, quick=True)) is not None:
                return True
            nominated = snapshot.ledger.claims.get(uid)
            return bool(nominated and snapshot.fits_without(demand, [(nominated.node, [uid])])[0])
        except pod_requests.Unplaceable:
            return False
