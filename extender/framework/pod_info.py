"""What one pod takes from its node."""

import functools
import sys
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from gpuslice.api import attachments, disruptions, gangs, names, objects, pod_allocations, records

Labels = tuple[tuple[str, str], ...]
_NO_PLACEMENT = records.Placement({})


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
    gang: str = ""  # the key of the gang with which it is evicted
    bound_at: float = 0  # this and the next are in seconds since 1970
    ends_by: float = 0
    lent: bool = False
    extended: tuple[tuple[str, int], ...] = ()  # its resources of other device plugins
    shares: tuple[records.Share, ...] = ()  # of the running pod, where several containers have some
    parts: tuple[tuple[str, float], ...] = ()  # as in `records.Placement`
    workload: str = ""  # equal for the replicas of one workload in a namespace, and empty for a bare pod
    movable: bool = False  # the pod itself does not stand in the way of defragmenting

    @property
    def counted(self) -> pod_allocations.CardAmount:
        """On all of its cards together, as quotas and queues count it."""
        loads, parts = self.cards or {}, dict(self.parts)
        return pod_allocations.total(
            load._replace(core=core_of_card(load.core, parts[uuid])) if uuid in parts else load
            for uuid, load in loads.items()
        )

    @property
    def memory_mib(self) -> int:
        """On all of its cards together."""
        return sum(load.memory_mib for load in (self.cards or {}).values())

    def cards_held(self, sizes: Mapping[str, int]) -> float:
        """As queues count them. `sizes` has the MiB of the node's cards, by UUID."""
        parts = dict(self.parts)
        held = sum(
            parts.get(uuid, 1)
            * (
                1
                if load.containers == pod_allocations.ALL_CONTAINERS
                else pod_allocations.part_of_card(*load[:2], sizes[uuid])
            )
            for uuid, load in (self.cards or {}).items()
            if uuid in sizes
        )
        shares = (share for share in self.shares if share.uuid in sizes)
        return max(
            held,
            sum(
                parts.get(share.uuid, 1)
                * pod_allocations.part_of_card(share.memory_mib, share.core, sizes[share.uuid])
                for share in shares
            ),
        )


def core_of_card(core: int, part: float) -> int:
    """A MIG instance's compute as a percent of its card. Rounded down, so that all of them are one card."""
    return max(int(core * part), min(core, 1))


def workload_of(pod: objects.Metadata) -> str:
    """A Deployment's is the same across a rollout, although its ReplicaSets differ."""
    if not (owner := pod.controller):
        return ""
    revision = pod.labels.get("pod-template-hash") or pod.labels.get("rollouts-pod-template-hash")
    return sys.intern(f"{owner.kind}/{owner.name.removesuffix(f'-{revision}') if revision else owner.name}")


def of_placed(pod: objects.Pod, node: str, placement: records.Placement) -> Claim:
    stages = pod_allocations.stages(pod.spec)
    claim = of_held(pod, node, pod_allocations.held(placement, stages), placement)
    if len(stages[-1]) < 2:
        return claim
    shares = tuple(share for container in stages[-1] for share in placement.containers[container])
    return msgspec.structs.replace(claim, shares=shares)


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


def of_held(
    pod: objects.Pod,
    node: str,
    cards: dict[str, pod_allocations.CardAmount] | None,
    placement: records.Placement = _NO_PLACEMENT,
) -> Claim:
    metadata = pod.metadata
    gang = gangs.of(metadata)
    created, ends_by = metadata.creation_timestamp, metadata.deletion_timestamp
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
        # A PodGroup's size is not on the pod, and may be 1. Then the placement shows whether it is a gang.
        gang.key
        if gang and (gang.size or placement.next_member or not cards or not pod.spec.node_name)
        else "",
        placement.bound_at or (objects.seconds(created) if created and cards else 0),
        objects.seconds(ends_by) if ends_by else 0,
        placement.lent,
        pod_allocations.extended_request(pod.spec),
        parts=tuple(placement.parts.items()),
        workload=workload_of(metadata) if cards else "",
        movable=bool(cards and not (gang or placement.resized)) and _may_be_moved(metadata),
    )


def _may_be_moved(pod: objects.Metadata) -> bool:
    return (
        disruptions.will_be_replaced(pod)
        and not disruptions.protection(pod)
        and names.KUEUE_ADMITTED not in pod.labels
    )


@functools.lru_cache(maxsize=4096)
def _shared(labels: Labels) -> Labels:
    """The pods of one workload then keep one copy between them."""
    return labels
