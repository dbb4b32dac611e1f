"""The extender's metrics. Only the leader's describe the cluster, so a standby doubles no sum."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from extender.allocator import queues, snapshots
from extender.scheduler import coscheduling, cycle, standings
from extender.serve import fragmentation_metrics, pending_metrics
from gpuslice.api import pod_allocations, reasons
from gpuslice.server import metrics
from gpuslice.text import units

_Amounts = Mapping[metrics.Labels, fragmentation_metrics.Amount]

_WAIT_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 14400)
_ALWAYS_SHOWN = (
    *(reason.code for reason in reasons.Reason),
    *(pending_metrics.QUEUED, pending_metrics.GATED, pending_metrics.KUBE_SCHEDULER),
    *(coscheduling.INCOMPLETE, coscheduling.NO_ROOM, coscheduling.BINDING),
)

FILTER = metrics.histogram("filter", "Time to answer the scheduler's filter.")
PRIORITIZE = metrics.histogram("prioritize", "Time to answer the scheduler's prioritize.")
_BIND = metrics.histogram("bind", "Time to answer the scheduler's bind, with the API's write.", ["outcome"])
BOUND, NOT_BOUND = _BIND.labels("bound"), _BIND.labels("failed")
CREATION_TO_BIND = metrics.histogram(
    "creation_to_bind", "Time from a pod's creation until it is bound.", buckets=_WAIT_SECONDS
)


def page(
    scheduler: cycle.Scheduler,
    unbound: pending_metrics.Pods,
    problems: Callable[[], Mapping[str, str]],
    leads: Callable[[], bool],
) -> metrics.Page:
    def state() -> Iterator[metrics.Family]:
        leading = leads()
        meaning = "1 if this replica's scheduler leads and its ledger is complete, else 0."
        yield metrics.gauge("extender_leader", meaning, (), {(): leading})
        yield from metrics.of_policies(problems())
        if leading:
            snapshot = scheduler.snapshot()
            fleet = snapshot.ledger.fleet()
            view, kinds = fleet.view(np.arange(len(fleet.nodes))), list(fleet.kinds)
            yield from _of_fleet(fragmentation_metrics.by_model(view, kinds))
            yield from _of_queues(scheduler.queue_statuses())
            yield _of_namespaces(snapshot)
            yield from _of_waiting(
                unbound.waiting(scheduler.waiting_reasons(), any_cards=fleet.card_count > 0)
            )

    return metrics.page([FILTER, PRIORITIZE, _BIND, CREATION_TO_BIND], state)


def _of_fleet(models: Mapping[str, fragmentation_metrics.Totals]) -> Iterator[metrics.Family]:
    grantable: _Amounts = {(model,): totals.grantable for model, totals in models.items()}
    yield from _pair("grantable", "that policies allow to be granted", ("model",), grantable)
    free: _Amounts = {(model,): totals.free for model, totals in models.items()}
    yield from _pair("free", "that is not granted", ("model",), free)
    stranded: _Amounts = {
        (model, cause): amount
        for model, totals in models.items()
        for cause, amount in totals.stranded.items()
    }
    meaning = "that is free where something else has run out"
    yield from _pair("stranded", meaning, ("model", "cause"), stranded)
    yield metrics.gauge(
        "fleet_memory_largest_free_bytes",
        "The most free memory on any one usable card.",
        ("model",),
        {(model,): totals.largest_free_mib * units.MIB for model, totals in models.items()},
    )


def _pair(state: str, meaning: str, labels: metrics.Labels, amounts: _Amounts) -> Iterator[metrics.Family]:
    memory = {key: amount.memory_mib * units.MIB for key, amount in amounts.items()}
    yield metrics.gauge(f"fleet_memory_{state}_bytes", f"Memory of usable cards {meaning}.", labels, memory)
    compute = {key: amount.core / pod_allocations.WHOLE_CORE for key, amount in amounts.items()}
    meaning = f"Compute of usable cards {meaning}, in whole cards."
    yield metrics.gauge(f"fleet_compute_{state}_cards", meaning, labels, compute)


def _of_queues(statuses: Sequence[standings.QueueStatus]) -> Iterator[metrics.Family]:
    """A guarantee or a limit has a series only in the units that it is written in."""
    amounts = {
        (status.queue.name, state): amount
        for status in statuses
        for state, amount in (
            ("guarantee", status.guarantee),
            ("limit", queues.bound_of(status.queue.limit)),
            ("used", status.used._asdict()),
            ("borrowed", status.borrowed._asdict()),
            ("waiting", status.waiting._asdict()),
        )
    }
    for field, name, meaning, unit in (
        ("cards", "queue_cards", "A queue's cards. A share counts as its larger part.", 1),
        ("memory", "queue_memory_bytes", "A queue's GPU memory.", units.MIB),
        ("core", "queue_compute_cards", "A queue's compute, in whole cards.", 1 / pod_allocations.WHOLE_CORE),
    ):
        values: dict[metrics.Labels, float] = {
            key: its[field] * unit for key, its in amounts.items() if field in its
        }
        yield metrics.gauge(name, meaning, ("queue", "state"), values)
    counts: dict[metrics.Labels, float] = {(status.queue.name,): status.waiting_pods for status in statuses}
    yield metrics.gauge(
        "queue_waiting_pods", "A queue's GPU pods that have found no room.", ("queue",), counts
    )


def _of_namespaces(snapshot: snapshots.Snapshot) -> metrics.Family:
    accounts = snapshot.accounts
    return metrics.gauge(
        "namespace_queue_info",
        "The queue of a namespace that holds cards.",
        ("namespace", "queue"),
        {(namespace, accounts.queue_of(namespace).name): 1 for namespace in snapshot.ledger.cards_held()},
    )


def _of_waiting(pods: Iterator[tuple[str, float]]) -> Iterator[metrics.Family]:
    now = time.time()
    counts: dict[metrics.Labels, float] = {(reason,): 0 for reason in _ALWAYS_SHOWN}
    longest = counts.copy()
    for reason, created in pods:
        key = (reason,)
        counts[key] = counts.get(key, 0) + 1
        longest[key] = max(longest.get(key, 0), now - created)
    yield metrics.gauge("waiting_pods", "Pods of the gpuslice scheduler without a node.", ["reason"], counts)
    yield metrics.gauge("waiting_longest_seconds", "Age of the oldest waiting pod.", ["reason"], longest)
