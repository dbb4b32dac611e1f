"""The pods that filter refused, kept so that freed room goes to them in order, and kube-scheduler is told.

kube-scheduler does not hear of room made by a policy edit or an expired reservation. It may also hear of a
deleted pod before the ledger does, and the head of its queue would then lose its turn.
"""

import dataclasses
import functools
import math

import cachetools
import msgspec
import numpy as np

from extender.allocator import allocate, gang_placement, snapshots
from extender.cache import ledgers
from extender.framework import node_arrays, pod_requests
from gpuslice.api import gangs, node_selection, objects, pod_allocations
from policies.api import policy_set

# By default the scheduler retries each pod within 5.5 minutes, so after this it is not waiting on us.
FORGET_SECONDS = 600.0

Rank = tuple[int, str, int]  # lower goes first: minus the priority, the second of creation, order of arrival
NO_ROWS: node_arrays.Indexes = np.zeros(0, dtype=np.intp)
_MOST_CACHED = 256


@dataclasses.dataclass
class History:
    """What outlasts one refusal. Times are those of the scheduler's `now`."""

    since: float = 0
    not_before: float = -math.inf
    plan_after: float = -math.inf  # for a preemption
    preempted_at: list[float] = dataclasses.field(default_factory=list)
    volumes: tuple[node_selection.Selector, ...] | None = None  # their node affinities, once they are known


@dataclasses.dataclass
class WaitingPod:
    pod: objects.Pod
    reason: str  # the code of what stopped it on the node that came nearest
    refused_at: float
    rows: node_arrays.Indexes  # the nodes that it may go to; their names would take ten times the memory
    tried_under: tuple[int, policy_set.PolicySet] | None  # the ledger's `room_version`, and the policies
    rank: Rank = (0, "", 0)
    request: pod_requests.Request | None = None
    short: node_arrays.Indexes = dataclasses.field(default_factory=lambda: NO_ROWS)  # see `short_rows`
    history: History = dataclasses.field(default_factory=History)
    _allowed: tuple[object, node_arrays.Indexes] | None = None

    def allowed_rows(self, filters: "NodeFilters") -> node_arrays.Indexes:
        """Also those that it may go to once they have its CPU and memory."""
        key = (filters.version, self.history.volumes is None, id(self.short))
        if not self._allowed or self._allowed[0] != key:
            passing = filters.passing(self.pod.spec, self.history.volumes or ())
            known = np.zeros(passing.size, dtype=bool)
            known[self.rows] = True
            known[self.short] |= self.can_be_judged()
            self._allowed = key, np.flatnonzero(passing & (known | known[node_arrays.UNKNOWN_NODE]))
        return self._allowed[1]

    def can_be_judged(self) -> bool:
        """Whether `NodeFilters` has all of kube-scheduler's tests that matter to this pod."""
        pod, spec = self.pod, self.pod.spec
        kinds = ("podAffinity", "podAntiAffinity")
        terms = sum(len(spec.affinity.get(kind, {}).get(objects.REQUIRED_AFFINITY) or ()) for kind in kinds)
        if gangs.of(pod.metadata):
            terms -= sum(1 for kind in kinds for _ in gang_placement.terms_about_itself(pod, kind))
        return not (
            terms
            or spec.has_other_claims
            or any(
                rule.get("whenUnsatisfiable") == "DoNotSchedule" for rule in spec.topology_spread_constraints
            )
            or any(port.host_port for container in spec.containers for port in container.ports)
            or any(volume.ephemeral for volume in spec.volumes)
            or self.has_unread_volumes
        )

    @property
    def has_unread_volumes(self) -> bool:
        return self.history.volumes is None and any(
            volume.persistent_volume_claim for volume in self.pod.spec.volumes
        )

    @functools.cached_property
    def _nodes_key(self) -> int:
        return hash(self.rows.tobytes())

    def node_with_room(
        self, snapshot: snapshots.Snapshot, misfits: set[object], filters: "NodeFilters | None" = None
    ) -> str | None:
        """`misfits` holds the cases that are known not to fit, as many waiting pods are alike.

        With `filters` it looks at CPU and memory too, and not only at the nodes that it was offered.
        """
        fleet, rows = snapshot.ledger.fleet(), self.rows
        try:
            self.request = snapshot.resolve(self.pod, self.request)
            if filters:
                rows = snapshot.with_extended(self.pod, self.allowed_rows(filters))
            demand = snapshot.demand(self.pod, self.request)
            if (case := (snapshot, demand, hash(rows.tobytes()) if filters else self._nodes_key)) in misfits:
                return None
            if filters:
                rows = rows[fleet.has_host(demand.host)[rows]]
            elif (
                node_arrays.UNKNOWN_NODE in rows
            ):  # a node that kube-scheduler knew first may have any row by now
                rows = np.arange(len(fleet.nodes))
            best = allocate.cheapest(snapshot.costs(demand, rows, quick=True))
        except pod_requests.Unplaceable:
            return None
        if best is None:
            misfits.add(case)
        return None if best is None else fleet.names[rows[best]]


def short_rows(fleet: node_arrays.Fleet, pod: objects.Pod) -> node_arrays.Indexes:
    """The nodes that kube-scheduler may leave out only because their pods have taken some resource."""
    if pod_allocations.extended_request(pod.spec):
        return np.arange(1, len(fleet.nodes))
    return np.flatnonzero(~fleet.has_host(pod_allocations.host_request(pod.spec)))[1:]


class NodeFilters:
    """The nodes that a pod may go to by selectors, taints, volumes and the kinds of resource."""

    def __init__(self, ledger: ledgers.Ledger) -> None:
        self._ledger = ledger
        self._cache = cachetools.LRUCache[object, node_arrays.Flags](_MOST_CACHED)

    @property
    def version(self) -> int:
        return self._ledger.node_version

    def passing(
        self, spec: objects.PodSpec, volumes: tuple[node_selection.Selector, ...]
    ) -> node_arrays.Flags:
        """By row."""
        wanted, affinity = pod_allocations.extended_request(spec), node_selection.required_node_affinity(spec)
        key = (
            self.version,
            wanted,
            msgspec.json.encode((spec.node_selector, spec.tolerations, affinity, volumes)),
        )
        if key not in self._cache:
            self._cache[key] = np.array(
                [
                    (node := self._ledger.nodes.get(name)) is not None
                    and dict(wanted).keys() <= dict(node.extended).keys()
                    and node_selection.admits(spec, name, node.labels, node.spec)
                    and all(node_selection.selects_node(volume, name, node.labels) for volume in volumes)
                    for name in self._ledger.fleet().names
                ]
            )
        return self._cache[key]
