"""What each pod holds on each node. A node is always counted afresh, so no error can build up."""

import collections
from collections.abc import Callable, Iterable, Mapping

from extender.framework import node_arrays, node_info, pod_info
from gpuslice.api import names, objects, pod_allocations
from policies.api import policy_set

_PARTS = 10**9  # of a card. Whole numbers can be added and taken away again without an error.


class Ledger:
    """Claims by pod UID, whether the pod is bound or only has a reservation. Not thread-safe."""

    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self.claims: dict[str, pod_info.Claim] = {}
        self.by_node: dict[str, Mapping[str, pod_info.Claim]] = {}  # replaced, never edited: forks share them
        self.nodes: dict[str, node_info.Node] = {}
        self.room_version = 0  # goes up whenever a waiting pod may have come to fit
        self.releases = 0  # likewise, and also when a pod without a GPU has gone
        self.node_version = 0  # goes up whenever a node has changed
        self.discouraged: set[str] = set()  # nodes with a PreferNoSchedule taint
        self.has_cliques = False  # whether any node has had the label of NVLink between nodes
        self.priorities: collections.Counter[int] = collections.Counter()  # of the claims on cards
        self._policies = policies
        self._counted_under = policies()
        self._granted: dict[str, pod_allocations.CardAmount] = {}
        # Only where there are queues: by namespace, the cards held on each node and on all.
        self._held_on: dict[str, Mapping[str, int]] = {}
        self._held: collections.Counter[str] = collections.Counter()
        self._fleet = node_arrays.Fleet()
        self._stale: dict[str, None] = {}  # a set that keeps its order, since that order breaks ties

    def fork(self, policies: Callable[[], policy_set.PolicySet], nodes: Iterable[str] | None) -> "Ledger":
        """A copy with these nodes, or with all. Either way it has the namespaces' totals."""
        fork = Ledger(policies)
        fork._granted, fork.priorities = self._granted.copy(), self.priorities.copy()
        fork.discouraged, fork.has_cliques = self.discouraged.copy(), self.has_cliques
        if self._counted_under.queues or self._policies().queues:
            self.fleet()
            fork._held_on, fork._held = self._held_on.copy(), self._held.copy()
        if nodes is None:
            fork._fleet, fork._counted_under = self.fleet().copy(), self._counted_under
            fork.claims, fork.by_node, fork.nodes = self.claims.copy(), self.by_node.copy(), self.nodes.copy()
            return fork
        for name in nodes:
            if name in self.nodes:
                fork.nodes[name], fork._stale[name] = self.nodes[name], None
            fork.by_node[name] = self.pods_on(name)
            fork.claims.update(fork.by_node[name])
        return fork

    def book(self, uid: str, claim: pod_info.Claim) -> None:
        if (old := self.claims.get(uid)) != claim:
            versions = self.room_version, self.releases
            self.release(uid)
            if old and (old.node, old.cards, old.host) == (claim.node, claim.cards, claim.host):
                self.room_version, self.releases = versions
            self.claims[uid] = claim
            self.by_node[claim.node] = {**self.pods_on(claim.node), uid: claim}
            self._tally(claim, 1)

    def release(self, uid: str) -> None:
        if claim := self.claims.pop(uid, None):
            others = dict(self.by_node.pop(claim.node))
            del others[uid]
            if others:
                self.by_node[claim.node] = others
            self._tally(claim, -1)
            self.room_version += claim.cards != {}
            self.releases += 1

    def pods_on(self, node: str) -> Mapping[str, pod_info.Claim]:
        return self.by_node.get(node, {})

    def granted(self, namespace: str, except_uid: str | None = None) -> pod_allocations.CardAmount:
        """The sum of what a namespace's pods hold."""
        total = self._granted.get(namespace, pod_allocations.CardAmount())
        if except_uid in self.claims and (own := self.claims[except_uid]).cards:
            return pod_allocations.CardAmount(*map(int.__sub__, total, own.counted))
        return total

    def cards_held(self) -> dict[str, float]:
        """By namespace, as queues count them. It is empty where there are no queues."""
        self.fleet()
        return {namespace: parts / _PARTS for namespace, parts in self._held.items()}

    def card_sizes(self, node: str) -> dict[str, int]:
        return _sizes(self.fleet().node(node))

    def replace_node(self, name: str, node: node_info.Node, claims: Mapping[str, pod_info.Claim]) -> None:
        """Sets both a node and the pods on it."""
        self.nodes[name], self._stale[name] = node, None
        for uid in self.pods_on(name).keys() - claims.keys():
            self.release(uid)
        for uid, claim in claims.items():
            self.book(uid, claim)

    def put_node(self, node: objects.Node) -> None:
        name = node.metadata.name
        if any(taint.effect == "PreferNoSchedule" for taint in node.spec.taints):
            self.discouraged.add(name)
        else:
            self.discouraged.discard(name)
        self.has_cliques |= names.CLIQUE in node.metadata.labels
        seen = node_info.read_node(node)
        if self.nodes.get(name) != seen:
            self.nodes[name] = seen
            self._stale[name] = None
            self.room_version += 1
            self.node_version += 1

    def remove_node(self, node: objects.Object) -> None:
        """Its pods keep their claims: the node may come back with them still running."""
        name = node.metadata.name
        if name in self.nodes and self.nodes[name].uid == node.metadata.uid:
            del self.nodes[name]
            self.discouraged.discard(name)
            self._stale[name] = None
            self.node_version += 1

    def is_sound(self, uid: str) -> bool:
        """Whether the cards of this claim are not overcommitted, on a node without a fault."""
        claim = self.claims[uid]
        state = self.fleet().node(claim.node)
        return state.fault is None and all(
            card.owner != node_arrays.SEVERAL_OWNERS and all(map(int.__le__, card.used, card.limit))
            for card in state.cards
            if card.card.uuid in (claim.cards or ())
        )

    def fleet(self) -> node_arrays.Fleet:
        """The cards as they stand now."""
        policies = self._policies()
        before = self._counted_under
        if policies is not before and (
            policies.cards != before.cards or bool(policies.queues) != bool(before.queues)
        ):
            self._stale.update(dict.fromkeys(self.nodes))
        self._counted_under = policies
        for name in self._stale:
            if node := self.nodes.get(name):
                self._fleet.put(name, node_info.count(node, self.pods_on(name).values(), policies))
            else:
                self._fleet.remove(name)
            if policies.queues or self._held_on:
                self._count_held(name, self.pods_on(name).values() if policies.queues else ())
        self._stale.clear()
        return self._fleet

    def _count_held(self, node: str, claims: Iterable[pod_info.Claim]) -> None:
        sizes, held = _sizes(self._fleet.node(node)), collections.Counter[str]()
        for claim in claims:
            if claim.cards:
                held[claim.namespace] += round(claim.cards_held(sizes) * _PARTS)
        self._held.update(held)
        for namespace, parts in self._held_on.pop(node, {}).items():
            self._held[namespace] -= parts
            if not self._held[namespace]:
                del self._held[namespace]
        if held:
            self._held_on[node] = held

    def _tally(self, claim: pod_info.Claim, sign: int) -> None:
        self._stale[claim.node] = None
        if not claim.cards:
            return
        memory_mib, core, containers = self.granted(claim.namespace)
        for load in [claim.counted] if claim.parts else claim.cards.values():
            memory_mib += sign * load.memory_mib
            core += sign * load.core
            containers += sign * load.containers
        self._granted[claim.namespace] = pod_allocations.CardAmount(memory_mib, core, containers)
        self.priorities[claim.priority] += sign
        if not containers:
            del self._granted[claim.namespace]
        if not self.priorities[claim.priority]:
            del self.priorities[claim.priority]


def _sizes(node: node_arrays.NodeState) -> dict[str, int]:
    return {state.card.uuid: state.size_mib for state in node.cards}
