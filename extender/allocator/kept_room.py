"""Cards that are kept for a pod or gang that has waited long, and who may use them meanwhile."""

from typing import NamedTuple

import msgspec

from extender.allocator import queues
from extender.framework import pod_requests
from gpuslice.api import gangs, names, objects, records

SHORT_SECONDS = 600  # a pod that must end this soon delays the start by no more


class Kept(NamedTuple):
    name: str  # for people
    members: frozenset[str]  # the UIDs of the pods that it is kept for
    cards: dict[str, tuple[str, ...]]  # UUIDs, by node
    priority: int
    guaranteed: bool
    cards_per_pod: float
    may_evict: bool
    # While pods that cannot be evicted are on the cards, the rest would stand idle. Only then is it lent.
    blockers: frozenset[str]
    ahead: frozenset[str]  # the UIDs of nominated pods, and of the members of gangs that go first
    lending: bool = True  # False once only pods are in the way to which it was lent, or it would never end
    freed: tuple[str, ...] = ()  # cards that pods have just left. They may be better ones to keep.

    @property
    def uuids(self) -> tuple[str, ...]:
        return tuple(uuid for its in self.cards.values() for uuid in its)

    def narrow(self, request: pod_requests.Request, accounts: queues.Accounts) -> pod_requests.Demand:
        if not self.binds(request, accounts):
            return request.demand
        if not (closed := self.freed + (() if self.lends_to(request, accounts) else self.uuids)):
            return request.demand
        return msgspec.structs.replace(request.demand, not_kept=records.Selector(exclude_uuids=closed))

    def binds(self, request: pod_requests.Request, accounts: queues.Accounts) -> bool:
        """Whether the pod is behind the one that the room is kept for."""
        uid = request.pod.metadata.uid
        if not request.demand.parts or uid in self.members or uid in self.ahead:
            return False
        alone = not gangs.of(request.pod.metadata)  # a gang within its guarantee is among those `ahead`
        guaranteed = alone and accounts.within_guarantee(request.queue, [request.demand])
        return (guaranteed, request.pod.spec.priority) <= (self.guaranteed, self.priority)

    def lends_to(self, request: pod_requests.Request, accounts: queues.Accounts) -> bool:
        spec = request.pod.spec
        if not (self.blockers and self.lending) or gangs.of(request.pod.metadata):
            return False
        # A pod as large as the one that waits would only change places with it.
        smaller = accounts.need(request.demand).cards < self.cards_per_pod
        evictable = spec.priority < self.priority or (smaller and is_safe_to_evict(request.pod))
        return (self.may_evict and evictable) or 0 < (spec.active_deadline_seconds or 0) <= SHORT_SECONDS


def is_safe_to_evict(pod: objects.Pod) -> bool:
    return (
        pod.metadata.annotations.get(names.SAFE_TO_EVICT) == "true"
        and names.KUEUE_ADMITTED not in pod.metadata.labels
    )
