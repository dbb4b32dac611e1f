"""What `queues` reads, and its table."""

import functools
from collections.abc import Mapping, Sequence

from cli.cluster import model
from cli.get import filters
from cli.printers import cells, table
from extender import public as extender
from gpuslice.api import attachments, objects
from gpuslice.k8s import informer, kube
from policies.api import policy_set
from policies.cache import namespaces, snapshot

_HEADER = ("NAME", "GUARANTEE", "LIMIT", "USED", "BORROWED", "WAITING")
_WIDE = ("WEIGHT", "NAMESPACES")
_KEYS = {"cards": "cards", "memory": "memoryMiB", "core": "core"}

Amounts = dict[str, float]


class Queue(model.Shown, kw_only=True):
    name: str  # empty for the namespaces that have no queue
    namespaces: list[str]
    weight: float
    guarantee: Amounts
    limit: Amounts
    used: Amounts
    borrowed: Amounts
    waiting: Amounts
    waiting_pods: int


def read(api: kube.Client, gpuslice_namespace: str) -> list[Queue]:
    if not (stored := snapshot.read(api, gpuslice_namespace)).queues:
        return []
    spaces = informer.list_all(api, namespaces.PATH, objects.Object)
    labels = {space.metadata.name: space.metadata.labels for space in spaces}
    policies = policy_set.PolicySet(stored.all, labels)
    pods = {
        pod.metadata.uid: pod
        for query in (objects.UNFINISHED, attachments.HOLDERS)  # a finished one may still hold its card
        for pod in informer.list_all(api, "/api/v1/pods", objects.Pod, query)
    }.values()
    nodes = informer.list_all(api, "/api/v1/nodes", objects.Node)
    cluster = extender.snapshot_of(policies, nodes, (pod for pod in pods if pod.spec.node_name))
    return [
        Queue(
            name=status.queue.name,
            namespaces=[name for name in sorted(labels) if policies.queue_for(name) is status.queue],
            weight=status.queue.weight,
            guarantee=_amounts(status.guarantee),
            limit=_amounts(extender.bound_of(status.queue.limit)),
            used=_amounts(status.used._asdict()),
            borrowed=_amounts(status.borrowed._asdict()),
            waiting=_amounts(status.waiting._asdict()),
            waiting_pods=status.waiting_pods,
        )
        for status in extender.queue_statuses(cluster, filter(extender.is_waiting, pods))
        if status.queue.name or any(status.used) or status.waiting_pods
    ]


def choose(queues: Sequence[Queue], names: Sequence[str]) -> filters.Choice:
    chosen = [queue for queue in queues if not names or queue.name in names]
    absent = sorted(set(names).difference(queue.name for queue in chosen))
    return filters.Choice(chosen, functools.partial(_table, chosen), absent, True)


def _amounts(bound: Mapping[str, float]) -> Amounts:
    return {_KEYS[field]: round(amount, 2 if field == "cards" else None) for field, amount in bound.items()}


def _table(queues: Sequence[Queue], look: cells.Look) -> table.Table:
    rows = [table.Row((queue.name,), _cells(queue, look)) for queue in queues]
    return table.Table((*_HEADER, *(_WIDE if look.wide else ())), rows)


def _cells(queue: Queue, look: cells.Look) -> Sequence[str]:
    """Amounts are in the units of the queue's own guarantee and limit."""
    keys = (queue.guarantee.keys() | queue.limit.keys()) or {"cards"}

    def text(amounts: Amounts) -> str:
        parts = [_text(key, amount) for key, amount in amounts.items() if look.wide or key in keys]
        return ", ".join(parts) or cells.NONE

    waiting = f"{cells.count(queue.waiting_pods, 'pod')} ({text(queue.waiting)})"
    return (
        queue.name or "(none)",
        *map(text, (queue.guarantee, queue.limit, queue.used, queue.borrowed)),
        waiting if queue.waiting_pods else cells.NONE,
        *((f"{queue.weight:g}", ",".join(queue.namespaces) or cells.NONE) if look.wide else ()),
    )


def _text(key: str, amount: float) -> str:
    if key == "cards":
        return extender.show_amount(key, amount)
    return cells.percent(round(amount)) if key == "core" else cells.size(round(amount))
