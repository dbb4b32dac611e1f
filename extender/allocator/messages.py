"""Puts a node's reason into figures and names, for the pod's Event and for `gpuslice why`."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from extender.allocator import snapshots
from extender.cache import ledgers
from extender.framework import node_arrays, pod_requests
from gpuslice.api import objects, reasons, records, selection
from gpuslice.text import spelling, units

Reason = reasons.Reason
_NAMED = 3
_SHORTAGES = {Reason.NO_MEMORY: 0, Reason.NO_CORE: 1, Reason.CROWDED: 2}  # positions in a `holdings.Load`


def short_form(planner: snapshots.Planner, pod: objects.Pod, refused: Mapping[str, str]) -> dict[str, str]:
    """The nearest node, with its reason in full if there is more to say. Other namespaces go unnamed."""
    reason = reasons.nearest(refused.values())
    if reason is None:
        return {}
    try:
        demand = planner.demand(pod)
    except pod_requests.Unplaceable:
        return {}
    if not demand.parts:
        return {}
    tied = [node for node, text in refused.items() if text == reason.value]
    node = tied[int(roominess(planner.ledger.fleet(), demand, tied, reason).argmax())]
    detail = describe(planner.ledger, demand, node, reason, pod.metadata.namespace, discreet=True)
    return {node: f"{reason.value} ({detail})"} if detail else {}


def roominess(
    fleet: node_arrays.Fleet, demand: pod_requests.Demand, nodes: Sequence[str], reason: Reason
) -> node_arrays.Floats:
    """By node: the more, the less is missing there."""
    view = fleet.view(fleet.rows(nodes))
    suitable = view.accepted_by([*demand.selectors, *(part.ask.select for part in demand.parts[:1])])
    room = view.size_mib if reason is Reason.TOO_LARGE else view.free[_SHORTAGES.get(reason, 0)] * view.open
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
    """Empty where the reason says all."""
    cards = ledger.fleet().node(node).cards
    if not cards or not demand.parts:
        return ""

    def holders(card: node_arrays.CardState) -> str:
        return _holders(ledger, node, card.card.uuid, namespace, discreet)

    apart = sum(len(demand.stages) - 1 in part.stages for part in demand.parts)
    if reason is Reason.TOO_FEW_CARDS and demand.arrangement == "apart" and len(cards) < apart:
        return f"needs {apart} cards to keep its containers apart; {node} has {len(cards)}"
    for part in demand.parts:
        suitable = [each for each in cards if _suits(each, (*demand.selectors, part.ask.select))]
        count = sum((each.container, each.ask) == (part.container, part.ask) for each in demand.parts)
        if reason in _SHORTAGES:
            text = _shortage(part.ask, count, node, suitable, reason, holders)
        else:
            text = _mismatch(part.ask, count, node, cards, suitable, reason)
        if text:
            return text
    return ""


def _suits(state: node_arrays.CardState, selectors: Iterable[records.Selector]) -> bool:
    kind = node_arrays.Kind(state.card.model, state.size_mib, levels=state.card.levels)
    key = selection.uuid_key(state.card.uuid)
    return all(
        kind.suits(each)
        and (not each.uuids or key in map(selection.uuid_key, each.uuids))
        and key not in map(selection.uuid_key, each.exclude_uuids)
        for each in selectors
    )


def _mismatch(
    ask: records.Ask,
    count: int,
    node: str,
    cards: Sequence[node_arrays.CardState],
    suitable: Sequence[node_arrays.CardState],
    reason: Reason,
) -> str:
    large = [each for each in suitable if each.size_mib >= ask.memory_mib]
    match reason:
        case Reason.NO_MATCH if not suitable:
            kinds = sorted({f"{each.card.model} {units.format_mib(each.size_mib)}" for each in cards})
            return f"{node} has {spelling.listing(kinds, _NAMED)}"
        case Reason.NO_LEVEL if not suitable:
            levels = sorted({each.card.level or "not watched" for each in cards})
            return f"{node}'s cards are {spelling.listing(levels, _NAMED)}"
        case Reason.TOO_LARGE if suitable and not large:
            largest = units.format_mib(max(each.size_mib for each in suitable))
            return f"needs {units.format_mib(ask.memory_mib)}; {node}'s largest suitable card has {largest}"
        case Reason.TOO_FEW_CARDS if len(large) < count:
            return f"needs {count} cards; {node} has {len(large)}"
        case Reason.UNHEALTHY if failed := [each.card for each in large if not each.card.healthy]:
            return f"card {failed[0].uuid} of {node}: {failed[0].problem or 'its agent gives no cause'}"
        case Reason.WITHDRAWN if withdrawn := [each.card.uuid for each in large if each.withdrawn]:
            return f"{spelling.listing(withdrawn, _NAMED)} of {node}"
    return ""


def _shortage(
    ask: records.Ask,
    count: int,
    node: str,
    suitable: Sequence[node_arrays.CardState],
    reason: Reason,
    holders: Callable[[node_arrays.CardState], str],
) -> str:
    """Among the cards that pass the earlier tests, as in `diagnosis`."""

    def spare(card: node_arrays.CardState, position: int) -> int:
        need = (pod_requests.memory_on([ask], card.size_mib), ask.core, 1)
        if pod_requests.is_whole(ask):
            need = (card.limit.memory_mib, card.limit.core, 1)
        return card.limit[position] - card.used[position] - need[position]

    position = _SHORTAGES[reason]
    usable = [
        each
        for each in suitable
        if each.card.healthy
        and not each.withdrawn
        and each.size_mib >= ask.memory_mib
        and all(spare(each, earlier) >= 0 for earlier in range(position))
    ]
    usable.sort(key=lambda each: -spare(each, position))
    if len(usable) < count or spare(card := usable[count - 1], position) >= 0:
        return ""
    free = max(card.limit[position] - card.used[position], 0)
    memory = units.format_mib(pod_requests.memory_on([ask], card.size_mib))
    needs, has = (
        (memory, f"{units.format_mib(free)} free"),
        (f"{ask.core}% of compute", f"{free}% free"),
        ("room for a container", f"all of its {card.limit.containers} containers"),
    )[position]
    if pod_requests.is_whole(ask):
        needs, has = (
            "all of the card" if count > 1 else "a whole card",
            f"{units.format_mib(card.used.memory_mib)} granted",
        )
    which = "best card" if count == 1 else "next best card"
    enough = sum(spare(each, position) >= 0 for each in usable)
    several = f" on each of {count} cards, and {enough} will do" if count > 1 else ""
    return f"needs {needs}{several}; {node}'s {which} has {has}{holders(card)}"


def _holders(ledger: ledgers.Ledger, node: str, uuid: str, namespace: str, discreet: bool) -> str:
    claims = [each for each in ledger.by_node.get(node, {}).values() if uuid in (each.cards or ())]
    names = sorted(each.name for each in claims if each.namespace == namespace)
    others = sorted(f"{each.namespace}/{each.name}" for each in claims if each.namespace != namespace)
    if not discreet:
        names += others
    elif others and len(names) < _NAMED:
        names.append(
            "a pod of another namespace" if len(others) == 1 else f"{len(others)} pods of other namespaces"
        )
    else:
        names += others  # past the ones that are named, so only counted
    return f", held by {spelling.listing(names, _NAMED)}" if names else ""
