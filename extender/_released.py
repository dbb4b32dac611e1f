"""Calls of an earlier release that an alias alone cannot keep working. Only `moved.txt` points here."""

from collections.abc import Mapping, Sequence

from extender.allocator import allocate, snapshots
from extender.framework import node_arrays, pod_info, pod_requests
from extender.preemption import victims
from extender.scheduler import cycle
from gpuslice.api import objects


class Holders:
    def __init__(self, scheduler: cycle.Scheduler) -> None:
        self._scheduler = scheduler

    def __contains__(self, uid: str) -> bool:
        return any(
            held == uid and kind is cycle.Kind.ATTACHED for held, _, kind in self._scheduler.allocations()
        )

    def put(self, pod: objects.Pod, /) -> None:
        self._scheduler.put_attach_pod(pod)

    def remove(self, pod: objects.Object, /) -> None:
        self._scheduler.remove_attach_pod(pod)

    def orphans(self) -> list[objects.Pod]:
        return self._scheduler.orphaned_attach_pods()


def scenes(
    scheduler: cycle.Scheduler, pod: objects.Pod, doomed: Mapping[str, Sequence[str]]
) -> tuple[pod_requests.Demand, list[victims.Candidate]]:
    return scheduler.preemption_candidates(pod, doomed)


def place(
    planner: snapshots.Snapshot, pod: objects.Pod, demand: pod_requests.Demand, rows: node_arrays.Indexes
) -> pod_info.Choice | None:
    best = allocate.cheapest(planner.costs(demand, rows))
    return None if best is None else planner.hold(pod, demand, planner.ledger.fleet().names[rows[best]])
