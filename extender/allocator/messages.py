"""Adds figures and names to a node's reason, for the pod's Event and for `gpuslice why`."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from extender.allocator import greedy, snapshots
from extender.cache import ledgers
from extender.framework import node_arrays, pod_requests
from gpuslice.api import objects, reasons, records
from gpuslice.text import spelling, units

Reason = reasons.Reason
_NAMED = 3
_SHORTAGES = {
    Reason.NO_MEMORY: node_arrays.MEMORY,
    Reason.NO_CORE: node_arrays.CORE,
    Reason.CROWDED: node_arrays.CONTAINERS,
}


def short_form(
    planner: snapshots.Snapshot,
    pod: objects.Pod,
    refused: Mapping[str, str],
    request: pod_requests.Request | None = None,
) -> dict[str, str]:
    """The nearest node, with its reason in full if there is more to say. Other namespaces go unnamed."""
    try:
        demand = planner.demand(pod, request)
    except pod_requests.Unplaceable:
        return {}
    if not demand.parts or not (reason := reasons.nearest(refused.values())):
        return {}
    tied = [node for node, text in refused.items() if text == reason.value]
    node = tied[int(roominess(planner.ledger.fleet(), demand, tied, reason).argmax())]
    detail = describe(planner.ledger, demand, node, reason, pod.metadata.namespace, discreet=True)
    return {node: f"{reason.value} ({detail})"} if detail else {}


def in_full(
    snapshot: snapshots.Snapshot, demand: pod_requests.Demand, node: str, reason: Reason, namespace: str
) -> str:
    detail = describe(snapshot.ledger, demand, node, reason, namespace)
    return f"{reason.value} ({detail})" if detail else reason.value


def distances(
    snapshot: snapshots.Snapshot, demand: pod_requests.Demand, nodes: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """For each node that cannot take the demand, a key that sorts the nearest miss first."""
    why, order = snapshot.evaluate(demand.for_feasibility(), nodes).explain(), list(Reason)
    room = {
        reason: roominess(snapshot.ledger.fleet(), demand, list(why), reason) for reason in set(why.values())
    }
    return {
        node: (-order.index(reason), -room[reason][index]) for index, (node, reason) in enumerate(why.items())
    }


def roominess(
    fleet: node_arrays.Fleet, demand: pod_requests.Demand, nodes: Sequence[str], reason: Reason
) -> node_arrays.Floats:
    """By node: the higher, the less is missing there."""
    view = fleet.view(fleet.rows(nodes))
    suitable = view.accepted_by([*demand.selectors, *(part.ask.select for part in demand.parts[:1])])
    free = view.free[_SHORTAGES.get(reason, node_arrays.MEMORY)] * view.open
    room = view.size_mib if reason is Reason.TOO_LARGE else free
    best: node_arrays.Floats = np.where(suitable, room, -1).max(axis=0)
    return best


def describe(
    ledger: ledgers.Ledger,
    demand: pod_requests.Demand,
    node: str,
    reason: Reason,
    namespace: str,
    *,
    discreet: bool = False,
) -> str:
    """Empty where the reason says all. If `discreet`, pods of other namespaces are only counted."""
    fleet = ledger.fleet()
    cards, view = fleet.node(node).cards, fleet.view(fleet.rows([node]))
    if not cards or not demand.parts:
        return ""

    def users(card: node_arrays.CardState) -> str:
        return _users(ledger, node, card.card.uuid, namespace, discreet)

    apart = sum(len(demand.stages) - 1 in part.stages for part in demand.parts)
    if reason is Reason.TOO_FEW_CARDS and demand.arrangement == "apart" and len(cards) < apart:
        return f"the pod needs {apart} cards to keep its containers apart, but {node} has {len(cards)}"
    for part in demand.parts:
        accepted = view.accepted_by([*demand.selectors, part.ask.select])[:, 0]
        count = sum((other.container, other.ask) == (part.container, part.ask) for other in demand.parts)
        if reason in _SHORTAGES:
            spare = (view.free - greedy.amount_of(view, part.ask))[:, :, 0]
            axis = _SHORTAGES[reason]
            # Only the cards that pass the earlier tests of `diagnosis`.
            usable = accepted & view.open[:, 0] & (view.size_mib[:, 0] >= part.ask.memory_mib)
            usable &= (spare[:axis] >= 0).all(axis=0)
            left = list(itertools.compress(zip(spare[axis].tolist(), cards, strict=False), usable))
            text = _shortage(part.ask, count, node, left, axis, users)
        else:
            text = _mismatch(part.ask, count, node, cards, list(itertools.compress(cards, accepted)), reason)
        if text:
            return text
    return ""


def _mismatch(
    ask: records.Ask,
    count: int,
    node: str,
    cards: Sequence[node_arrays.CardState],
    suitable: Sequence[node_arrays.CardState],
    reason: Reason,
) -> str:
    large = [state for state in suitable if state.size_mib >= ask.memory_mib]
    match reason:
        case Reason.NO_MATCH if not suitable:
            kinds = sorted({f"{state.card.model} {units.format_mib(state.size_mib)}" for state in cards})
            return f"{node} has {spelling.listing(kinds, _NAMED)}"
        case Reason.NO_LEVEL if not suitable:
            levels = sorted({state.card.level or "not watched" for state in cards})
            return f"{node}'s cards are {spelling.listing(levels, _NAMED)}"
        case Reason.TOO_LARGE if suitable and not large:
            needed = units.format_mib(ask.memory_mib)
            largest = units.format_mib(max(state.size_mib for state in suitable))
            return f"the pod needs {needed}, but {node}'s largest suitable card has {largest}"
        case Reason.TOO_FEW_CARDS if len(large) < count:
            return f"the pod needs {count} cards, but {node} has {len(large)}"
        case Reason.UNHEALTHY if failed := [state.card for state in large if not state.card.healthy]:
            return f"card {failed[0].uuid} of {node}: {failed[0].problem or 'its agent gives no cause'}"
        case Reason.WITHDRAWN if withdrawn := [state.card.uuid for state in large if state.withdrawn]:
            return f"{spelling.listing(withdrawn, _NAMED)} of {node}"
    return ""


def _shortage(
    ask: records.Ask,
    count: int,
    node: str,
    cards: list[tuple[float, node_arrays.CardState]],
    axis: int,
    users: Callable[[node_arrays.CardState], str],
) -> str:
    """With each of the `cards` comes what it would have to spare of `axis`, if it took the share."""
    cards.sort(key=lambda pair: -pair[0])
    enough = sum(spare >= 0 for spare, _ in cards)
    if len(cards) < count or enough >= count:
        return ""
    _, card = cards[count - 1]
    free = max(card.limit[axis] - card.used[axis], 0)
    if pod_requests.is_whole(ask):
        needs = "a whole card" if count == 1 else f"{count} whole cards"
        has = f"{units.format_mib(card.used.memory_mib)} allocated"
    elif axis == node_arrays.CONTAINERS and ask.exclusive:
        needs, has = "a card to itself" if count == 1 else f"{count} cards to itself", "other containers"
    else:
        memory = units.format_mib(pod_requests.memory_on([ask], card.size_mib))
        needs, has = {
            node_arrays.MEMORY: (memory, f"{units.format_mib(free)} free"),
            node_arrays.CORE: (f"{ask.core}% of compute", f"{free}% free"),
            node_arrays.CONTAINERS: ("room for a container", f"its limit of {card.limit[axis]} containers"),
        }[axis]
        needs += f" on each of {count} cards" * (count > 1)
    if count == 1:
        return f"the pod needs {needs}, but {node}'s best card has {has}{users(card)}"
    available = (
        f"only {enough} such card{'s' * (enough > 1)} free; another" if enough else "no such card free; one"
    )
    return f"the pod needs {needs}, but {node} has {available} card there has {has}{users(card)}"


def _users(ledger: ledgers.Ledger, node: str, uuid: str, namespace: str, discreet: bool) -> str:
    pods = [claim for claim in ledger.pods_on(node).values() if uuid in (claim.cards or ())]
    names = sorted(pod.name for pod in pods if pod.namespace == namespace)
    others = sorted(f"{pod.namespace}/{pod.name}" for pod in pods if pod.namespace != namespace)
    if discreet and others and len(names) < _NAMED:  # past that many, they are only counted anyway
        others = [
            "a pod of another namespace" if len(others) == 1 else f"{len(others)} pods of other namespaces"
        ]
    return f" and is used by {spelling.listing(names + others, _NAMED)}" if pods else ""
