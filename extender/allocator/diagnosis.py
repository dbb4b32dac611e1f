"""Says why nodes cannot take a demand."""

import collections
from collections.abc import Iterator

import msgspec
import numpy as np

from extender.allocator import greedy
from extender.framework import node_arrays, pod_requests
from extender.score import topology
from gpuslice.api import reasons

Reason = reasons.Reason
_ORDER = list(Reason)


def explain(
    fleet: node_arrays.Fleet, demand: pod_requests.Demand, rows: node_arrays.Indexes, cost: node_arrays.Floats
) -> list[Reason]:
    """By row, the first thing in the way. It means nothing for rows whose `cost` is finite."""
    view = fleet.view(rows)
    first = np.where(np.isnan(cost), _ORDER.index(Reason.TOO_COMPLEX), _ORDER.index(Reason.NO_COMBINATION))
    counts = collections.Counter((part.container, part.ask) for part in demand.parts)
    distinct = {
        (part.ask, part.largest_card_mib, counts[part.container, part.ask]): part for part in demand.parts
    }
    for (_, _, count), part in distinct.items():
        for reason, blocked in _obstacles(view, demand, part, count):
            first[blocked] = np.minimum(first[blocked], _ORDER.index(reason))
    return [
        fleet.nodes[row].fault or _ORDER[index]
        for row, index in zip(rows.tolist(), first.tolist(), strict=True)
    ]


def _obstacles(
    view: node_arrays.View, demand: pod_requests.Demand, part: pod_requests.Part, count: int
) -> Iterator[tuple[Reason, node_arrays.Flags]]:
    """Narrows the cards test by test, and yields the nodes that are left with fewer than `count`."""
    ask = part.ask
    has_enough = view.free >= greedy.amount_of(view, ask)
    accepted = view.accepted_by(demand.selectors)
    cards = accepted & view.accepted_by([ask.select])
    in_any_way = [
        msgspec.structs.replace(select, by_variable=False) for select in (*demand.selectors, ask.select)
    ]
    at_any_level = [msgspec.structs.replace(select, level="") for select in in_any_way]
    yield Reason.NO_MATCH, view.accepted_by(at_any_level).sum(axis=0) == 0
    yield Reason.NO_LEVEL, view.accepted_by(in_any_way).sum(axis=0) == 0
    yield Reason.NEEDS_SLOT, cards.sum(axis=0) == 0
    cards &= ask.memory_mib <= view.size_mib
    yield Reason.TOO_LARGE, cards.sum(axis=0) == 0
    enough = cards.sum(axis=0) >= count
    cards &= view.size_mib <= part.largest_card_mib
    yield Reason.OVER_LIMIT, enough & (cards.sum(axis=0) < count)
    for reason, selector in (
        (Reason.QUEUE_LIMIT, demand.within_limit),
        (Reason.CORE_QUOTA, demand.within_core_quota),
    ):
        if selector:
            enough = cards.sum(axis=0) >= count
            cards &= view.accepted_by([selector])
            yield reason, enough & (cards.sum(axis=0) < count)
    linked = demand.linked and count > 1
    if linked:
        yield Reason.NO_LINK, topology.most_linked(view, cards) < count
    yield Reason.TOO_FEW_CARDS, (cards.sum(axis=0) < count) | (accepted.sum(axis=0) < _fewest_cards(demand))
    for reason, passes in (
        (Reason.WITHDRAWN, ~view.withdrawn),
        (Reason.UNHEALTHY, view.open),
        (Reason.OTHER_NAMESPACE, view.admits(demand.namespace)),
        (Reason.REPLICA, view.accepted_by([demand.no_replica] if demand.no_replica else [])),
        (Reason.NO_MEMORY, has_enough[node_arrays.MEMORY]),
        (Reason.NO_CORE, has_enough[node_arrays.CORE]),
        (Reason.CROWDED, has_enough[node_arrays.CONTAINERS]),
    ):
        cards &= passes
        yield reason, cards.sum(axis=0) < count
    if linked:
        yield Reason.LINKED_IN_USE, topology.most_linked(view, cards) < count
    if demand.not_kept:
        cards &= view.accepted_by([demand.not_kept])
        yield Reason.KEPT, (topology.most_linked(view, cards) if linked else cards.sum(axis=0)) < count


def _fewest_cards(demand: pod_requests.Demand) -> int:
    if demand.arrangement != "apart":
        return demand.width
    return max(sum(stage in part.stages for part in demand.parts) for stage in range(len(demand.stages)))
