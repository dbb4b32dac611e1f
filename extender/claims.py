"""What one pod takes from its node."""

import msgspec

from gpuslice import holdings, objects, records


class Claim(msgspec.Struct, frozen=True, gc=False):
    node: str
    namespace: str
    name: str
    cards: dict[str, holdings.Load] | None  # None if its placement is unreadable: it may hold anything


def of_placed(pod: objects.Pod, node: str, placement: records.Placement) -> Claim:
    return _claim(pod, node, holdings.held(placement, holdings.stages(pod.spec)))


def of_bound(pod: objects.Pod) -> Claim | None:
    """None for a pod that takes nothing. A terminating pod still runs, so it keeps its claim."""
    if not pod.spec.node_name or pod.finished or not pod.gpu_containers:
        return None
    try:
        return of_placed(pod, pod.spec.node_name, holdings.placement_of(pod))
    except records.RecordError:
        return _claim(pod, pod.spec.node_name, None)


def _claim(pod: objects.Pod, node: str, cards: dict[str, holdings.Load] | None) -> Claim:
    return Claim(node, pod.metadata.namespace, pod.metadata.name, cards)
