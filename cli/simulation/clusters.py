"""A cluster in memory: the extender's planner, with the little that kube-scheduler does around it."""

from collections.abc import Iterable

import numpy as np

from cli.simulation import workloads
from extender.allocator import allocate, snapshots
from extender.framework import node_arrays, pod_requests
from gpuslice.api import objects, records
from policies.api import policy_set, schema


class Cluster:
    """Of equally good machines, the earlier one wins."""

    def __init__(self, machines: Iterable[workloads.Machine], strategy: records.Strategy) -> None:
        policy = schema.PlacementPolicy(name="simulation", strategy=strategy, cpu_only_pods=True)
        policies = policy_set.PolicySet([policy])
        self.planner = snapshots.Planner(lambda: policies)
        # Without a quota, a shape's demand never changes.
        self._demands: dict[workloads.Shape, pod_requests.Demand] = {}
        for machine in machines:
            self.planner.ledger.put_node(workloads.node(machine))

    def arrive(self, name: str, shape: workloads.Shape) -> allocate.Choice | None:
        pod = workloads.pod(name, shape)
        if (demand := self._demands.get(shape)) is None:
            demand = self._demands[shape] = self.planner.demand(pod)
        self.planner.forecast.observe(demand)
        return place(self.planner, pod, demand, roomy_rows(self.planner.ledger.fleet(), demand))

    def leave(self, name: str) -> None:
        self.planner.ledger.release(name)


def roomy_rows(fleet: node_arrays.Fleet, demand: pod_requests.Demand) -> node_arrays.Indexes:
    """The nodes with enough CPU and memory, which are those that kube-scheduler would offer."""
    cpu, memory = fleet.free_host()
    roomy = (cpu >= demand.host.cpu_milli) & (memory >= demand.host.memory_mib)
    roomy[node_arrays.UNKNOWN_NODE] = False
    return np.flatnonzero(roomy)


def place(
    planner: snapshots.Planner, pod: objects.Pod, demand: pod_requests.Demand, rows: node_arrays.Indexes
) -> allocate.Choice | None:
    best = allocate.cheapest(planner.costs(demand, rows))
    return None if best is None else planner.hold(pod, demand, planner.ledger.fleet().names[rows[best]])
