"""A cluster in memory, on which the pods of a trace arrive and leave."""

from collections.abc import Iterable

from cli.simulation import workloads
from extender import public as extender
from gpuslice.api import records
from policies.api import policy_set, schema


class Cluster:
    """Of equally good machines, the earlier one wins."""

    def __init__(self, machines: Iterable[workloads.Machine], strategy: records.Strategy) -> None:
        policy = schema.PlacementPolicy(name="simulation", strategy=strategy, cpu_only_pods=True)
        self.planner = extender.snapshot_of(policy_set.PolicySet([policy]), map(workloads.node, machines), ())
        self._requests: dict[workloads.Shape, extender.Request] = {}

    def arrive(self, name: str, shape: workloads.Shape) -> extender.Choice | None:
        pod = workloads.pod(name, shape)
        request = self._requests[shape] = self.planner.resolve(pod, self._requests.get(shape))
        self.planner.forecast.observe(request.demand)
        return self.planner.place(request._replace(pod=pod))

    def leave(self, name: str) -> None:
        self.planner.remove(name)
