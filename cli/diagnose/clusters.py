"""Ranks the nodes by how near they come to taking a pod."""

import collections
from collections.abc import Iterator, Sequence
from fractions import Fraction

from cli.diagnose import cases, facts, node_filters
from extender import public as extender
from gpuslice.api import attachments, names
from policies.api import policy_set

_NAMED = 3
_GPU_LABELS = (names.NODE, "nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present")


class Cluster:
    def __init__(
        self,
        nodes: Sequence[facts.Node],
        pods: Sequence[facts.Pod],
        policies: policy_set.PolicySet,
        pod: facts.Pod,
        budgets: Sequence[extender.Budget] = (),
        gang: extender.GangDetails | None = None,
    ) -> None:
        self._nodes, self._policies, self._pod = nodes, policies, pod
        self._budgets = budgets
        others = [other for other in pods if other.metadata.uid != pod.metadata.uid]
        self.standing = extender.standing_of(policies, nodes, [*others, pod], pod, budgets, gang)
        self._snapshot = self.standing.snapshot
        self._tenants: dict[str, dict[str, facts.Pod]] = collections.defaultdict(dict)
        for other in others:
            # The members of its gang that fit count as if they ran.
            claim = self._snapshot.ledger.claims.get(other.metadata.uid)
            node = claim.node if claim and claim.gang and self.standing.gang else other.spec.node_name
            self._tenants[node][other.metadata.uid] = other
        self._taken = {name: node_filters.total(its.values()) for name, its in self._tenants.items()}

    def nearest_first(self, *, wants_cards: bool) -> list[facts.Node]:
        """Nodes that show no sign of a card are left out, if any other does that the pod may go to."""
        with_cards = [node for node in self._nodes if wants_cards and _has_cards(node)]
        nodes = with_cards
        if attachments.of(self._pod):  # no node but its target's is of any use
            nodes = list(filter(self._is_wanted, self._nodes))
        elif not any(map(self._is_wanted, with_cards)):
            rest = [node for node in self._nodes if not (wants_cards and _has_cards(node))]
            nodes = [*with_cards, *filter(self._is_wanted, rest)] if with_cards else rest
        distances = self._card_distances([node.metadata.name for node in nodes])

        def distance(node: facts.Node) -> tuple[float, ...]:
            of_cards = distances.get(node.metadata.name, ())
            others = list(node_filters.obstacles(self._pod, node, self._taken.get(node.metadata.name, {})))
            return not self._is_wanted(node), len(others) + bool(of_cards), *of_cards

        return sorted(nodes, key=distance)

    def case(self, node: facts.Node) -> cases.Case:
        name = node.metadata.name
        claims, taken = self._snapshot.ledger.pods_on(name), self._taken.get(name, {})
        return cases.Case(
            self._pod, node, self._policies, claims, self._tenants[name], taken, self._snapshot, self._budgets
        )

    def left_out(self) -> Iterator[str]:
        found = [
            (node, inventory.left_out)
            for node in self._nodes
            if (inventory := cases.inventory_of(node)) and inventory.left_out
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
            obstacle.code not in (node_filters.SELECTOR, node_filters.AFFINITY)
            for obstacle in node_filters.obstacles(self._pod, node, {})
        )

    def _card_distances(self, nodes: Sequence[str]) -> dict[str, tuple[float, float]]:
        """For the nodes whose cards are in the way. A quota is the same everywhere, so it is ignored."""
        try:
            demand = self._snapshot.resolve(self._pod).demand
            return extender.distances(self._snapshot, demand, nodes) if demand.parts and nodes else {}
        except extender.Unplaceable:
            return {}


def _has_cards(node: facts.Node) -> bool:
    return (
        names.INVENTORY in node.metadata.annotations
        or any(label in node.metadata.labels for label in _GPU_LABELS)
        or any(name.startswith("nvidia.com/") for name in node.status.capacity)
    )
