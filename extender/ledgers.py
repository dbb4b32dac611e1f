"""Who has what. A node's row is always counted afresh from its claims, so no error can build up."""

from collections.abc import Iterable
from typing import NamedTuple

from extender import claims, fleets
from gpuslice import holdings, names, objects, reasons, records

MAX_CONTAINERS = 32


class Node(NamedTuple):
    uid: str
    inventory: str | None
    served: bool
    cards: tuple[records.Card, ...] = ()
    fault: reasons.Reason | None = None


class Ledger:
    """Claims by pod UID, whether the pod is bound or only has a hold. Not thread-safe."""

    def __init__(self) -> None:
        self.claims: dict[str, claims.Claim] = {}
        self.room_version = 0  # goes up whenever a waiting pod may have come to fit
        self.discouraged: set[str] = set()  # nodes with a PreferNoSchedule taint
        self.nodes: dict[str, Node] = {}
        self._by_node: dict[str, dict[str, claims.Claim]] = {}
        self._fleet = fleets.Fleet()
        self._stale: dict[str, None] = {}  # a set that keeps its order, since that order breaks ties

    def book(self, uid: str, claim: claims.Claim) -> None:
        if self.claims.get(uid) != claim:
            self.release(uid)
            self.claims[uid] = self._by_node.setdefault(claim.node, {})[uid] = claim
            self._stale[claim.node] = None

    def release(self, uid: str) -> None:
        if claim := self.claims.pop(uid, None):
            del self._by_node[claim.node][uid]
            if not self._by_node[claim.node]:
                del self._by_node[claim.node]
            self._stale[claim.node] = None
            self.room_version += 1

    def put_node(self, node: objects.Node) -> None:
        name, uid = node.metadata.name, node.metadata.uid
        if any(taint.effect == "PreferNoSchedule" for taint in node.spec.taints):
            self.discouraged.add(name)
        else:
            self.discouraged.discard(name)
        inventory = node.metadata.annotations.get(names.INVENTORY)
        seen = Node(uid, inventory, served=node.status.allocatable.get(names.SLOT, "0") != "0")
        if name not in self.nodes or self.nodes[name][:3] != seen[:3]:
            self.nodes[name] = _with_cards(seen)
            self._stale[name] = None
            self.room_version += 1

    def remove_node(self, node: objects.Object) -> None:
        """Its pods keep their claims: the node may come back with them still running."""
        name = node.metadata.name
        if name in self.nodes and self.nodes[name].uid == node.metadata.uid:
            del self.nodes[name]
            self.discouraged.discard(name)
            self._stale[name] = None

    def is_sound(self, node: str) -> bool:
        """Whether all that is claimed on a node fits its cards."""
        state = self.fleet().node(node)
        return state.fault is None and all(
            used <= limit for card in state.cards for used, limit in zip(card.used, card.limit, strict=True)
        )

    def fleet(self) -> fleets.Fleet:
        """The cards as they stand now."""
        for name in self._stale:
            if name in self.nodes:
                self._fleet.put(name, _count(self.nodes[name], self._by_node.get(name, {}).values()))
            else:
                self._fleet.remove(name)
        self._stale.clear()
        return self._fleet


def _with_cards(node: Node) -> Node:
    if node.inventory is None:
        return node._replace(fault=reasons.Reason.NO_AGENT)
    try:
        cards = records.decode(records.Inventory, node.inventory).cards
    except records.RecordError:
        return node._replace(fault=reasons.Reason.BAD_INVENTORY)
    return node._replace(cards=cards, fault=None if node.served else reasons.Reason.AGENT_AWAY)


def _count(node: Node, tenants: Iterable[claims.Claim]) -> fleets.NodeState:
    fault = node.fault
    loads: dict[str, list[holdings.Load]] = {}
    for claim in tenants:
        if claim.cards is None:
            fault = fault or reasons.Reason.BAD_PLACEMENT
        for uuid, load in (claim.cards or {}).items():
            loads.setdefault(uuid, []).append(load)
    cards = tuple(
        fleets.CardState(
            card,
            holdings.Load(card.memory_mib, 100, MAX_CONTAINERS),
            holdings.total(loads.get(card.uuid, ())),
        )
        for card in node.cards
    )
    return fleets.NodeState(cards, fault)
