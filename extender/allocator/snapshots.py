"""The ledger, the policies and the placer as one: where would this pod go now? Not thread-safe."""

from collections.abc import Callable, Sequence

import numpy as np

from extender.allocator import allocate, quotas
from extender.cache import ledgers
from extender.framework import node_arrays, pod_info, pod_requests
from extender.score import forecasts
from gpuslice.api import objects
from policies.api import policy_set


class Planner:
    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self.policies = policies
        self.ledger = ledgers.Ledger(policies)
        self.forecast = forecasts.Forecast()
        self._placer = allocate.Placer(self.ledger.fleet(), self.forecast)

    def demand(self, pod: objects.Pod) -> pod_requests.Demand:
        """The pod's demand under its policy and what is left of its quota. Raises `Unplaceable`."""
        policies = self.policies()
        policy = pod_requests.policy_of(pod, policies)
        return quotas.within(pod_requests.of(pod, policies), pod.metadata.namespace, policy, self.ledger)

    def learn(self, pod: objects.Pod) -> None:
        """Counts the pod's demand, placed or not. Call it once for a pod."""
        try:
            self.forecast.observe(pod_requests.of(pod, self.policies()))
        except pod_requests.Unplaceable:
            return

    def costs(
        self, demand: pod_requests.Demand, rows: node_arrays.Indexes, *, quick: bool = False
    ) -> node_arrays.Floats:
        fleet = self.ledger.fleet()
        cost = self._placer.costs(demand, rows, quick=quick)
        if not demand.parts and not (has_cards := fleet.has_cards(rows)).all():
            return np.where(has_cards, np.inf, 0)  # a pod without a GPU strands nothing on a node without one
        return cost

    def best_if_offered(self, demand: pod_requests.Demand, offered: Sequence[str]) -> str | None:
        """The cluster's best node, if the scheduler has offered it. Looking up every name would cost more."""
        fleet = self.ledger.fleet()
        if not demand.parts or 2 * len(offered) < len(fleet.nodes):
            return None
        cpu, memory = fleet.free_host()
        rows = np.flatnonzero((cpu >= demand.host.cpu_milli) & (memory >= demand.host.memory_mib))
        best = allocate.cheapest(self._placer.costs(demand, rows, quick=True))
        name = None if best is None else fleet.names[rows[best]]
        return name if name in offered else None

    def hold(self, pod: objects.Pod, demand: pod_requests.Demand, node: str) -> allocate.Choice | None:
        """Books the best cards on that node under the pod's UID, if it fits there."""
        rows = self.ledger.fleet().rows([node])
        if not self._placer.fits(demand, int(rows[0])):
            return None
        choice = self._placer.choice(demand, int(rows[0]))._replace(node=node)
        claim = pod_info.of_placed(pod, node, choice.placement)
        quotas.check(claim, pod_requests.policy_of(pod, self.policies()), self.ledger)
        self.ledger.book(pod.metadata.uid, claim)
        return choice
