"""The agent's metrics: its cards, and what each container was granted of them and uses."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from agent.model import allocations, cards
from agent.node import pod_cache
from gpuslice.api import attachments, objects, pod_allocations, records, usage_reports
from gpuslice.server import metrics
from gpuslice.text import units

_ALLOCATE = metrics.histogram("allocate", "Time to answer the kubelet's Allocate.", ["outcome"])
_EVICTIONS = metrics.counter("evictions", "Attempts to evict a pod that is over its share.", ["outcome"])
# Made now, so that a rate sees the first of each.
GRANTED, REFUSED = _ALLOCATE.labels("granted"), _ALLOCATE.labels("refused")
EVICTED, BLOCKED = _EVICTIONS.labels("evicted"), _EVICTIONS.labels("blocked")

_CARD = ("node", "uuid")
_CONTAINER = (*_CARD, "namespace", "pod", "container")
_POD = (*_CARD, "uid", "namespace", "pod", "workload", "model", "labels")

_MOST_LABEL_TEXT = 2000  # some stores refuse a series with a longer value
_REVISIONS = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
# Controllers set these, and they would give each revision or replica a recorded series of its own.
_GENERATED = {
    *_REVISIONS,
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "controller-revision-hash",
    "controller-uid",
    "pod-template-generation",
    "statefulset.kubernetes.io/pod-name",
}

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
            live, measured = {pod.metadata.uid: pod for pod in node_pods.live()}, usage()
            holding = (pod for pod in live.values() if pod.gpu_containers and not pod.released)
            placed = [(pod, placement) for pod in holding if (placement := allocations.placement(pod))]
            yield from _of_grants(node, found, placed)
            yield from _of_use(node, found, placed, measured)
            yield from _of_pods(node, found, placed, measured, live)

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
    no_compute: set[metrics.Labels] = set()
    for use in (*usage.containers, *usage.strays):
        if not use.core_known:
            no_compute.add((node, use.uuid))
        if use.uuid in offered:
            _add(on_cards, (node, use.uuid), use.used_mib, use.used_core)
        if use.granted_mib and (pod := by_uid.get(use.uid)):
            key = (node, use.uuid, pod.metadata.namespace, _pod_name(pod), use.container)
            of_containers[key] = (use.used_mib, use.used_core)
            if not use.core_known:
                no_compute.add(key)
    on_cards = {key: (mib, min(core, pod_allocations.WHOLE_CORE)) for key, (mib, core) in on_cards.items()}
    yield from _gauges("card", "used", "that all processes use of the card", _CARD, on_cards, no_compute)
    yield from _gauges("container", "used", "that the container uses", _CONTAINER, of_containers, no_compute)


def _of_pods(
    node: str,
    reading: cards.Reading,
    placed: _Placed,
    usage: usage_reports.Usage,
    live: Mapping[str, pod_cache.Pod],
) -> Iterator[metrics.Family]:
    """In cards, as queues count them, and with all that a report must know of a pod once it is gone."""
    by_uuid = {card.uuid: card for card in reading.cards}
    uses = {(use.uid, use.container, use.uuid): use for use in usage.containers}
    granted: dict[metrics.Labels, float] = {}
    used: dict[metrics.Labels, float] = {}
    for pod, placement in placed:
        meta, stages = pod.metadata, pod_allocations.stages(pod.spec)
        target = pod
        if attachment := attachments.of(pod):
            remembered = objects.Metadata(attachment.pod, uid=attachment.uid, labels=attachment.labels)
            target = live.get(attachment.uid) or pod_cache.Pod(remembered)
        about = (meta.uid, meta.namespace, target.metadata.name, _workload(target.metadata))
        for uuid, load in pod_allocations.held(placement, stages).items():
            if not (card := by_uuid.get(uuid)):
                continue
            shares = {
                name: share
                for name in pod.gpu_containers
                for share in placement.containers[name]
                if share.uuid == uuid
            }
            running = (shares[name] for name in stages[-1] if name in shares)
            granted[node, uuid, *about, card.model, _labels(target.metadata)] = max(
                card.part if uuid in placement.exclusive else _cards(card, load.memory_mib, load.core),
                sum(_cards(card, share.memory_mib, share.core) for share in running),
            )
            names = {attachment.container if attachment else name: share for name, share in shares.items()}
            parts = [
                _used(card, share, uses.get((target.metadata.uid, name, uuid)), target.status_of(name))
                for name, share in names.items()
            ]
            if uuid in usage.cards and None not in parts:
                used[node, uuid, meta.uid] = sum(part or 0 for part in parts)
    yield metrics.gauge("pod_granted_cards", "The part of the card that the pod holds.", _POD, granted)
    yield metrics.gauge("pod_used_cards", "The part of the card that the pod uses.", (*_CARD, "uid"), used)


def _cards(card: records.Card, memory_mib: int, core: int) -> float:
    return card.part * pod_allocations.part_of_card(memory_mib, core, card.memory_mib)


def _used(
    card: records.Card,
    share: records.Share,
    use: usage_reports.Use | None,
    status: pod_cache.ContainerStatus,
) -> float | None:
    """None if it is unknown. A container's use is divided among its own share and the attached ones."""
    if use is None:
        return None if status.running else 0
    if not use.core_known:
        return None
    portion = share.memory_mib / max(use.granted_mib, share.memory_mib, 1)
    return portion * _cards(card, use.used_mib, use.used_core)


def _workload(pod: objects.Metadata) -> str:
    """As kubectl names it. A Deployment's is the same across a rollout, although its ReplicaSets differ."""
    if not (owner := pod.controller):
        return f"Pod/{pod.name}"
    for label, kind in _REVISIONS.items():
        if owner.kind == "ReplicaSet" and owner.name.endswith(suffix := f"-{pod.labels.get(label)}"):
            return f"{kind}/{owner.name.removesuffix(suffix)}"
    return f"{owner.kind}/{owner.name}"


def _labels(pod: objects.Metadata) -> str:
    """One value, as in a selector: keys are not valid names in Prometheus, and this adds no series."""
    text = "".join(f"{key}={value}," for key, value in sorted(pod.labels.items()) if key not in _GENERATED)
    return text[: _MOST_LABEL_TEXT + 1].rpartition(",")[0]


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
    subject: str,
    state: str,
    meaning: str,
    labels: Sequence[str],
    amounts: _Amounts,
    no_compute: Collection[metrics.Labels] = (),
) -> Iterator[metrics.Family]:
    memory = {key: mib * units.MIB for key, (mib, _) in amounts.items()}
    yield metrics.gauge(f"{subject}_memory_{state}_bytes", f"GPU memory {meaning}.", labels, memory)
    compute = {
        key: core / pod_allocations.WHOLE_CORE for key, (_, core) in amounts.items() if key not in no_compute
    }
    meaning = f"Compute {meaning}; 1 is a whole card."
    yield metrics.gauge(f"{subject}_compute_{state}_ratio", meaning, labels, compute)
