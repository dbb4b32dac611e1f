"""Clusters in memory that move pods for one that would be refused."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from cli.simulation import clusters, workloads
from extender.allocator import gang_placement
from extender.framework import pod_info
from extender.preemption import defragmenting, planning
from extender.scheduler import replacements
from gpuslice.api import objects


class Cluster(Protocol):
    def arrive(self, name: str, shape: workloads.Shape) -> object:
        """A false value if the pod is refused."""

    def leave(self, name: str) -> None: ...


class Defragmented:
    """The extender's own search, where every GPU pod is a ReplicaSet's. A move takes no time."""

    def __init__(self, machines: Sequence[workloads.Machine]) -> None:
        self.moves = self.placed = 0
        self._live = clusters.Cluster(machines, "least-waste").planner
        self._pods: dict[str, objects.Pod] = {}

    def arrive(self, name: str, shape: workloads.Shape) -> bool:
        pod = self._pods[name] = workloads.pod(name, shape)
        pod.metadata.owner_references = (objects.Owner("ReplicaSet", name, name, controller=True),)
        request = self._live.resolve(pod)
        self._live.forecast.observe(request.demand)
        rows = np.arange(1, len(self._live.ledger.fleet().nodes))
        placed = bool(self._live.place(request)) or (
            bool(shape.cards) and self._move(gang_placement.Member(request, rows))
        )
        self.placed += placed
        return placed

    def leave(self, name: str) -> None:
        self._live.remove(name)
        del self._pods[name]

    def _move(self, waiting: gang_placement.Member) -> bool:
        cluster, ledger = planning.Cluster(self._live.fork(), {}, (), math.inf), self._live.ledger
        replacement = replacements.finder(cluster.snapshot, lambda uid, _: self._pods[uid])
        if not (plan := defragmenting.plan(cluster, planning.Job("", [waiting], 1, False), replacement, ())):
            return False
        ((pod, its),) = plan.preemption.plans
        places = {move.uid: move.choice for move in plan.moves} | {pod.metadata.uid: its.choice}
        for uid, choice in places.items():
            ledger.book(uid, pod_info.of_placed(self._pods[uid], *choice))
        assert all(map(ledger.is_sound, places))
        self.moves += len(plan.moves)
        return True


class Pooled:
    """Admits a pod while the sums allow it, as if pods could be moved at will and even cut in pieces."""

    def __init__(self, machines: Sequence[workloads.Machine]) -> None:
        whole = [workloads.CARD * machine.cards for machine in machines]
        self._free = np.array(
            [[its.cpu_milli for its in machines], [its.memory_mib for its in machines], whole, whole]
        ).sum(axis=1)
        self._most_cards = max(machine.cards for machine in machines)
        self._held: dict[str, list[int]] = {}

    def arrive(self, name: str, shape: workloads.Shape) -> bool:
        needs = [
            shape.cpu_milli,
            shape.memory_mib,
            shape.cards * shape.card_memory,
            shape.cards * shape.card_core,
        ]
        if fits := shape.cards <= self._most_cards and bool((self._free >= needs).all()):
            self._free, self._held[name] = self._free - needs, needs
        return fits

    def leave(self, name: str) -> None:
        self._free += self._held.pop(name)
