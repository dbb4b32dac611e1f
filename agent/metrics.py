"""The agent's metrics: its cards, and what each container was granted of them and uses."""

import collections
from collections.abc import Callable, Iterator, Sequence

from agent.model import allocations, cards
from agent.node import pod_cache
from gpuslice.api import attachments, pod_allocations, records, usage_reports
from gpuslice.server import metrics
from gpuslice.text import units

_ALLOCATE = metrics.histogram("allocate", "Time to answer the kubelet's Allocate.", ["outcome"])
_EVICTIONS = metrics.counter("evictions", "Attempts to evict a pod that is over its share.", ["outcome"])
# Made now, so that a rate sees the first of each.
GRANTED, REFUSED = _ALLOCATE.labels("granted"), _ALLOCATE.labels("refused")
EVICTED, BLOCKED = _EVICTIONS.labels("evicted"), _EVICTIONS.labels("blocked")

_CARD = ("node", "uuid")
_CONTAINER = (*_CARD, "namespace", "pod", "container")

_Amounts = dict[metrics.Labels, tuple[int, int]]  # MiB, and percent of compute
_Placed = Sequence[tuple[pod_cache.Pod, records.Placement]]


def page(
    node: str,
    reading: Callable[[], cards.Reading],
    node_pods: pod_cache.NodePods,
    usage: Callable[[], usage_reports.Usage],
) -> metrics.Page:
    def state() -> Iterator[metrics.Family]:
        found = reading()
        yield from _of_cards(node, found)
        if node_pods.listed:  # before that, every card would look free
            holding = (pod for pod in node_pods.live() if pod.gpu_containers and not pod.released)
            placed = [(pod, placement) for pod in holding if (placement := allocations.placement(pod))]
            yield from _of_grants(node, found, placed)
            yield from _of_use(node, found, placed, usage())

    return metrics.page([_ALLOCATE, _EVICTIONS], state)


def _of_cards(node: str, reading: cards.Reading) -> Iterator[metrics.Family]:
    offered: dict[metrics.Labels, records.Card] = {(node, card.uuid): card for card in reading.offered}
    yield metrics.gauge(
        "card_info",
        "An offered card, with its level of enforcement.",
        (*_CARD, "model", "level"),
        {(*key, card.model, card.level or "none"): 1 for key, card in offered.items()},
    )
    healthy = {key: card.healthy for key, card in offered.items()}
    yield metrics.gauge("card_healthy", "1 if the card is healthy, else 0.", _CARD, healthy)
    sizes = {key: (card.memory_mib, pod_allocations.WHOLE_CORE) for key, card in offered.items()}
    yield from _gauges("card", "capacity", "that the card has", _CARD, sizes)
    yield metrics.gauge(
        "card_left_out",
        "Cards that are on the node and not offered. Some have no UUID.",
        (*_CARD, "model"),
        collections.Counter((node, card.uuid, card.model) for card in reading.left_out),
    )


def _of_grants(node: str, reading: cards.Reading, placed: _Placed) -> Iterator[metrics.Family]:
    """By the placements, as the extender counts, so they are known also where usage is not."""
    on_cards: _Amounts = {(node, card.uuid): (0, 0) for card in reading.offered}
    of_containers: _Amounts = {}
    for pod, placement in placed:
        for uuid, load in pod_allocations.held(placement, pod_allocations.stages(pod.spec)).items():
            _add(on_cards, (node, uuid), load.memory_mib, load.core)
        attachment = attachments.of(pod)
        for name in set(pod.gpu_containers) - _done(pod):
            for share in placement.containers[name]:
                container = attachment.container if attachment else name
                key = (node, share.uuid, pod.metadata.namespace, _pod_name(pod), container)
                _add(of_containers, key, share.memory_mib, share.core)
    yield from _gauges("card", "granted", "that pods hold of the card", _CARD, on_cards)
    yield from _gauges("container", "granted", "granted to the container", _CONTAINER, of_containers)


def _of_use(
    node: str, reading: cards.Reading, placed: _Placed, usage: usage_reports.Usage
) -> Iterator[metrics.Family]:
    # A report names the target, which may have no placement of its own.
    by_uid = {(attachments.of(pod) or pod.metadata).uid: pod for pod, _ in placed}
    offered = {card.uuid for card in reading.offered}
    on_cards: _Amounts = {(node, uuid): (0, 0) for uuid in usage.cards if uuid in offered}
    of_containers: _Amounts = {}
    for use in (*usage.containers, *usage.strays):
        if use.uuid in offered:
            _add(on_cards, (node, use.uuid), use.used_mib, use.used_core)
        if use.granted_mib and (pod := by_uid.get(use.uid)):
            key = (node, use.uuid, pod.metadata.namespace, _pod_name(pod), use.container)
            of_containers[key] = (use.used_mib, use.used_core)
    on_cards = {key: (mib, min(core, pod_allocations.WHOLE_CORE)) for key, (mib, core) in on_cards.items()}
    yield from _gauges("card", "used", "that all processes use of the card", _CARD, on_cards)
    yield from _gauges("container", "used", "that the container uses", _CONTAINER, of_containers)


def _done(pod: pod_cache.Pod) -> set[str]:
    """The plain init containers that have ended."""
    plain = (spec.name for spec in pod.spec.init_containers if spec.restart_policy != "Always")
    return {name for name in plain if "terminated" in pod.status_of(name).state}


def _pod_name(pod: pod_cache.Pod) -> str:
    """An attach pod's share is shown under the name of its target."""
    attachment = attachments.of(pod)
    return attachment.pod if attachment else pod.metadata.name


def _add(amounts: _Amounts, key: metrics.Labels, mib: int, core: int) -> None:
    before = amounts.get(key, (0, 0))
    amounts[key] = (before[0] + mib, before[1] + core)


def _gauges(
    subject: str, state: str, meaning: str, labels: Sequence[str], amounts: _Amounts
) -> Iterator[metrics.Family]:
    memory = {key: mib * units.MIB for key, (mib, _) in amounts.items()}
    yield metrics.gauge(f"{subject}_memory_{state}_bytes", f"GPU memory {meaning}.", labels, memory)
    compute = {key: core / pod_allocations.WHOLE_CORE for key, (_, core) in amounts.items()}
    meaning = f"Compute {meaning}; 1 is a whole card."
    yield metrics.gauge(f"{subject}_compute_{state}_ratio", meaning, labels, compute)
