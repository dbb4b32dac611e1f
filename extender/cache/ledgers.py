"""Who has what. A node's row is always counted afresh from its claims, so no error can build up."""

import collections
import contextlib
from collections.abc import Callable, Iterator

from extender.framework import node_arrays, node_info, pod_info
from gpuslice.api import objects, pod_allocations
from policies.api import policy_set


class Ledger:
    """Claims by pod UID, whether the pod is bound or only has a hold. Not thread-safe."""

    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self.claims: dict[str, pod_info.Claim] = {}
        self.by_node: dict[str, dict[str, pod_info.Claim]] = {}
        self.nodes: dict[str, node_info.Node] = {}
        self.room_version = 0  # goes up whenever a waiting pod may have come to fit
        self.discouraged: set[str] = set()  # nodes with a PreferNoSchedule taint
        self.priorities: collections.Counter[int] = collections.Counter()  # of the claims on cards
        self._policies = policies
        self._counted_under = policies()
        self._granted: dict[str, pod_allocations.Load] = {}
        self._fleet = node_arrays.Fleet()
        self._stale: dict[str, None] = {}  # a set that keeps its order, since that order breaks ties

    def book(self, uid: str, claim: pod_info.Claim) -> None:
        if self.claims.get(uid) != claim:
            self.release(uid)
            self.claims[uid] = self.by_node.setdefault(claim.node, {})[uid] = claim
            self._tally(claim, 1)

    def release(self, uid: str) -> None:
        if claim := self.claims.pop(uid, None):
            del self.by_node[claim.node][uid]
            if not self.by_node[claim.node]:
                del self.by_node[claim.node]
            self._tally(claim, -1)
            self.room_version += claim.cards != {}

    @contextlib.contextmanager
    def without(self, uid: str) -> Iterator[None]:
        """Leaves a claim out for a moment, which makes no room for anyone else."""
        claim, version = self.claims.get(uid), self.room_version
        self.release(uid)
        self.room_version = version
        try:
            yield
        finally:
            if claim:
                self.book(uid, claim)

    def granted(self, namespace: str) -> pod_allocations.Load:
        return self._granted.get(namespace, pod_allocations.Load())

    def put_node(self, node: objects.Node) -> None:
        name = node.metadata.name
        if any(taint.effect == "PreferNoSchedule" for taint in node.spec.taints):
            self.discouraged.add(name)
        else:
            self.discouraged.discard(name)
        seen = node_info.read_node(node)
        if self.nodes.get(name) != seen:
            self.nodes[name] = seen
            self._stale[name] = None
            self.room_version += 1

    def remove_node(self, node: objects.Object) -> None:
        """Its pods keep their claims: the node may come back with them still running."""
        name = node.metadata.name
        if name in self.nodes and self.nodes[name].uid == node.metadata.uid:
            del self.nodes[name]
            self.discouraged.discard(name)
            self._stale[name] = None

    def is_sound(self, uid: str) -> bool:
        """Whether the cards of this claim can carry all that is claimed of them."""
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
        if policies is not self._counted_under and policies.cards != self._counted_under.cards:
            self._stale.update(dict.fromkeys(self.nodes))
        self._counted_under = policies
        for name in self._stale:
            if name in self.nodes:
                tenants = self.by_node.get(name, {}).values()
                self._fleet.put(name, node_info.count(self.nodes[name], tenants, policies))
            else:
                self._fleet.remove(name)
        self._stale.clear()
        return self._fleet

    def _tally(self, claim: pod_info.Claim, sign: int) -> None:
        self._stale[claim.node] = None
        if not claim.cards:
            return
        memory_mib, core, containers = self.granted(claim.namespace)
        for load in claim.cards.values():
            memory_mib += sign * load.memory_mib
            core += sign * load.core
            containers += sign * load.containers
        self._granted[claim.namespace] = pod_allocations.Load(memory_mib, core, containers)
        self.priorities[claim.priority] += sign
        if not containers:
            del self._granted[claim.namespace]
        if not self.priorities[claim.priority]:
            del self.priorities[claim.priority]
