"""What one pod takes from its node."""

import functools
import sys
from typing import NamedTuple

import msgspec

from gpuslice.api import attachments, objects, pod_allocations, records

Labels = tuple[tuple[str, str], ...]


class Choice(NamedTuple):
    node: str
    placement: records.Placement


class Claim(msgspec.Struct, frozen=True, gc=False):
    """What one pod holds on its node. It has nothing to do with a ResourceClaim."""

    node: str
    namespace: str
    name: str
    cards: (
        dict[str, pod_allocations.CardAmount] | None
    )  # None if its placement is unreadable: it may hold anything
    host: pod_allocations.HostAmount = pod_allocations.HostAmount()
    # For preemption
    priority: int = 0
    labels: Labels = ()
    grace_seconds: int = 0
    ending: bool = False
    # For attach pods
    attachment: records.Attachment | None = None
    lingering: bool = False  # it has ended but its target has the card open, so evicting it frees nothing

    @property
    def memory_mib(self) -> int:
        """On all of its cards together."""
        return sum(load.memory_mib for load in (self.cards or {}).values())


def of_placed(pod: objects.Pod, node: str, placement: records.Placement) -> Claim:
    return of_held(pod, node, pod_allocations.held(placement, pod_allocations.stages(pod.spec)))


def of_bound(pod: objects.Pod) -> Claim | None:
    """None for a pod that takes nothing. A terminating pod still runs, so it keeps its claim."""
    if not pod.spec.node_name or pod.released:
        return None
    if not pod.gpu_containers:
        return of_held(pod, pod.spec.node_name, {})
    try:
        return of_placed(pod, pod.spec.node_name, pod_allocations.placement_of(pod))
    except records.RecordError:
        return of_held(pod, pod.spec.node_name, None)


def of_held(pod: objects.Pod, node: str, cards: dict[str, pod_allocations.CardAmount] | None) -> Claim:
    metadata = pod.metadata
    return Claim(
        sys.intern(node),
        sys.intern(metadata.namespace),
        metadata.name,
        cards,
        pod_allocations.host_request(pod.spec),
        pod.spec.priority,
        _shared(tuple(metadata.labels.items())),
        pod.spec.termination_grace_period_seconds,
        metadata.deletion_timestamp is not None,
        attachments.of(pod),
        pod.in_use and bool(pod.finished or metadata.deletion_timestamp),
    )


@functools.lru_cache(maxsize=4096)
def _shared(labels: Labels) -> Labels:
    """The pods of one workload then keep one copy between them."""
    return labels
