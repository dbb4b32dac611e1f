"""The extender's ledger, built from one listing, and the nodes that come nearest to taking a pod."""

import collections
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from cli.diagnose import cases, facts, node_filters
from extender.allocator import diagnosis, messages
from extender.framework import pod_info, pod_requests
from extender.scheduler import cycle
from gpuslice.api import attachments, names, pod_allocations, reasons
from policies.api import policy_set

_NAMED = 3
_GPU_LABELS = (names.NODE, "nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present")
_ORDER = list(reasons.Reason)


class Cluster:
    def __init__(
        self,
        nodes: Sequence[facts.Node],
        pods: Sequence[facts.Pod],
        policies: policy_set.PolicySet,
        pod: facts.Pod,
    ) -> None:
        self._nodes, self._policies, self._pod = nodes, policies, pod
        self._scheduler = cycle.Scheduler(lambda: policies)
        self._tenants: dict[str, dict[str, facts.Pod]] = collections.defaultdict(dict)
        for node in nodes:
            self._scheduler.put_node(node)
        for each in pods:
            if each.metadata.uid != pod.metadata.uid:
                self._scheduler.put_pod(each)
                self._tenants[each.spec.node_name][each.metadata.uid] = each
        self._scheduler.nominations.expire(time.time())
        self._taken = {name: node_filters.total(its.values()) for name, its in self._tenants.items()}

    def nearest_first(self, *, wants_cards: bool) -> list[facts.Node]:
        """Nodes that show no sign of a card are left out, if any other does that the pod may go to."""
        nodes = [each for each in self._nodes if wants_cards and _has_cards(each)]
        if attachments.of(self._pod):  # no node but its target's is of any use
            nodes = list(filter(self._is_wanted, self._nodes))
        elif not any(map(self._is_wanted, nodes)):
            nodes += [
                each
                for each in self._nodes
                if not (wants_cards and _has_cards(each)) and (not nodes or self._is_wanted(each))
            ]
        distances = self._card_distances([each.metadata.name for each in nodes])

        def distance(index: int) -> tuple[float, ...]:
            taken = self._taken.get(nodes[index].metadata.name, {})
            theirs = [each.code for each in node_filters.obstacles(self._pod, nodes[index], taken)]
            return not self._is_wanted(nodes[index]), len(theirs) + bool(distances[index]), *distances[index]

        return [nodes[index] for index in sorted(range(len(nodes)), key=distance)]

    def case(self, node: facts.Node) -> cases.Case:
        name, namespace, ledger = node.metadata.name, self._pod.metadata.namespace, self._scheduler.ledger
        here = dict(ledger.by_node.get(name, {}))
        own = (
            load
            for each in here.values()
            if each.namespace == namespace
            for load in (each.cards or {}).values()
        )
        elsewhere = pod_allocations.Load(
            *map(int.__sub__, ledger.granted(namespace), pod_allocations.total(own))
        )
        if elsewhere.containers:
            here[""] = pod_info.Claim("", namespace, "", {"": elsewhere})
        return cases.Case(
            self._pod, node, self._policies, here, self._tenants[name], self._taken.get(name, {})
        )

    def left_out(self) -> Iterator[str]:
        found = [
            (node, each.left_out)
            for node in self._nodes
            if (each := cases.inventory_of(node)) and each.left_out
            if not attachments.of(self._pod) or self._is_wanted(node)
        ]
        for node, cards in found[:_NAMED]:
            taken = self._taken.get(node.metadata.name, {})
            theirs = (name for name in node.status.allocatable if name.startswith("nvidia.com/"))
            idle = sum((node_filters.free(node, taken, name) for name in theirs), Fraction())
            count = f"{len(cards)} card{'s' * (len(cards) > 1)}"
            state = f", with {idle} idle under NVIDIA's plugin" if idle else ""
            yield f"{node.metadata.name} has {count} that gpuslice does not offer{state}: {cards[0].reason}"
        if len(found) > _NAMED:
            yield f"{len(found) - _NAMED} more nodes have such cards; see `gpuslice nodes`"

    def _is_wanted(self, node: facts.Node) -> bool:
        return all(
            each.code not in (node_filters.SELECTOR, node_filters.AFFINITY)
            for each in node_filters.obstacles(self._pod, node, {})
        )

    def _card_distances(self, nodes: Sequence[str]) -> list[tuple[float, ...]]:
        """Empty where the cards are no obstacle. A quota is the same on every node, so it is left aside."""
        planner, fleet = self._scheduler.planner, self._scheduler.ledger.fleet()
        try:
            demand = pod_requests.of(self._pod, self._policies)
            cost = planner.costs(demand, rows := fleet.rows(nodes)) if demand.parts and nodes else None
        except pod_requests.Unplaceable:
            cost = None
        if cost is None:
            return [()] * len(nodes)
        why = diagnosis.explain(fleet, demand, rows, cost)
        room = {reason: messages.roominess(fleet, demand, nodes, reason) for reason in set(why)}
        return [
            () if np.isfinite(cost[index]) else (-_ORDER.index(reason), -room[reason][index])
            for index, reason in enumerate(why)
        ]


def _has_cards(node: facts.Node) -> bool:
    return (
        names.INVENTORY in node.metadata.annotations
        or any(label in node.metadata.labels for label in _GPU_LABELS)
        or any(name.startswith("nvidia.com/") for name in node.status.capacity)
    )
