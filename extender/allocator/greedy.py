"""Fits a demand onto many nodes at once, part by part, each on the card that the strategy likes best.

For one part, or equal parts of one container, this finds a fit wherever there is one. For others it
may miss one, so it leaves such nodes undecided for `backtracking`.
"""

import functools
from typing import NamedTuple

import numpy as np

from extender.framework import node_arrays, pod_requests
from extender.score import strategies, topology
from gpuslice.api import records

NO_FIT = np.inf
UNDECIDED = np.nan
_GROWTH = 1e6  # outweighs any strategy's cost
_REPLICA = 2 * topology.OFF_NVLINK


class Need(NamedTuple):
    """One part, on each card of a view."""

    amount: node_arrays.Floats  # in the shape of `View.free`
    fits_alone: node_arrays.Flags


class Fit(NamedTuple):
    terms: node_arrays.Floats  # by term, then node. The first is NO_FIT or UNDECIDED where it is not a cost
    cards: node_arrays.Indexes  # by part, then node


def needs_of(view: node_arrays.View, demand: pod_requests.Demand) -> list[Need]:
    allowed = view.open & view.accepted_by(demand.selectors)
    if demand.namespace:
        allowed &= view.admits(demand.namespace)
    if narrowing := demand.narrowing:
        allowed &= view.accepted_by(narrowing)
    needs: dict[tuple[records.Ask, int], Need] = {}
    for ask, largest_card_mib in {(part.ask, part.largest_card_mib) for part in demand.parts}:
        amount = amount_of(view, ask)
        suits = allowed & view.accepted_by([ask.select]) & (amount <= view.free).all(axis=0)
        suits &= view.size_mib >= ask.memory_mib if ask.memory_mib else view.size_mib <= largest_card_mib
        needs[ask, largest_card_mib] = Need(amount, suits)
    return [needs[part.ask, part.largest_card_mib] for part in demand.parts]


def amount_of(view: node_arrays.View, ask: records.Ask) -> node_arrays.Floats:
    amount = np.empty_like(view.free)
    amount[node_arrays.MEMORY] = ask.memory_mib or view.memory_for(ask)
    amount[node_arrays.CORE], amount[node_arrays.CONTAINERS] = ask.core, 1
    if ask.exclusive:
        amount[node_arrays.CONTAINERS] = np.maximum(view.limit[node_arrays.CONTAINERS], 1)
    whole = pod_requests.takes_whole_card(amount[node_arrays.MEMORY], ask.core, view.size_mib)
    if whole is not False:
        np.copyto(amount[node_arrays.MEMORY_AND_CORE], view.limit[node_arrays.MEMORY_AND_CORE], where=whole)
    return amount


def fit(
    view: node_arrays.View,
    demand: pod_requests.Demand,
    strategy: strategies.Strategy,
    given: node_arrays.Indexes | None = None,
) -> Fit:
    """With `given` cards, by part and node, prices that assignment and chooses nothing."""
    needs = needs_of(view, demand)
    positions, nodes = view.open.shape
    free_by_stage = [view.free] * len(demand.stages)
    free = view.free
    fits = np.ones(nodes, dtype=bool)
    cards = np.zeros((len(needs), nodes), dtype=np.intp)
    taken: list[node_arrays.Flags] = []
    replicas = _REPLICA * view.count_in(demand.replica_cards) if demand.replica_cards else None
    for index, (part, need) in enumerate(zip(demand.parts, needs, strict=True)):
        left = _least([free_by_stage[stage] for stage in part.stages]) - need.amount
        after = np.minimum(free, left) if len(demand.stages) > 1 else left
        usable = need.fits_alone & (left >= 0).all(axis=0) & _arranged(view, demand, needs, taken)
        cost = strategy.card_cost(view, free, after)
        cost = cost if replicas is None else cost + replicas
        if len(demand.stages) - 1 not in part.stages:
            # An init container should reuse its pod's room, since more would be held for the pod's life.
            cost = cost + _GROWTH * (strategies.card_fill(view, after) - strategies.card_fill(view, free))
        if view.linked and (wanted := sum(other.container == part.container for other in demand.parts)) > 1:
            siblings = [cards[n] for n in range(index) if demand.parts[n].container == part.container]
            cost = cost + topology.penalty(view, usable, siblings, wanted)
        cards[index] = np.where(usable, cost, np.inf).argmin(axis=0) if given is None else given[index]
        fits &= usable.any(axis=0)
        taken.append(np.arange(positions)[:, None] == cards[index])
        for stage in part.stages:
            free_by_stage[stage] = free_by_stage[stage] - need.amount * taken[-1]
        free = _least(free_by_stage)
    terms = np.atleast_2d(strategy.node_cost(view, free, demand))
    if replicas is not None:
        terms[0] += (replicas * np.logical_or.reduce(taken)).sum(axis=0)
    if demand.linked or (view.linked and demand.width > 1):
        unlinked = _unlinked(view, demand, cards)
        terms[0] += topology.OFF_NVLINK * unlinked
        fits &= (unlinked == 0) | (not demand.linked)
    terms[0, ~fits] = NO_FIT
    if not _is_exact(demand):
        terms[0, ~fits & _may_fit(view, demand, needs)] = UNDECIDED
    return Fit(terms, cards)


def _unlinked(
    view: node_arrays.View, demand: pod_requests.Demand, cards: node_arrays.Indexes
) -> node_arrays.Floats:
    """By node: the number of containers whose cards NVLink does not join."""
    count = np.zeros(cards.shape[1])
    for container in {part.container for part in demand.parts if part.position}:
        count += ~topology.are_linked(view, cards[[part.container == container for part in demand.parts]])
    return count


def _least(arrays: list[node_arrays.Floats]) -> node_arrays.Floats:
    return functools.reduce(np.minimum, arrays)


def _on_one_card(demand: pod_requests.Demand) -> bool:
    return demand.max_cards == 1


def _is_exact(demand: pod_requests.Demand) -> bool:
    return _on_one_card(demand) or len({(part.container, part.ask) for part in demand.parts}) <= 1


def _arranged(
    view: node_arrays.View, demand: pod_requests.Demand, needs: list[Need], taken: list[node_arrays.Flags]
) -> node_arrays.Flags:
    """The cards that the next part may use, given those that the parts before it took."""
    allowed = np.ones_like(view.open)
    if not taken and len(needs) > 1 and _on_one_card(demand):
        for stage in range(len(demand.stages)):
            amounts = (n.amount for part, n in zip(demand.parts, needs, strict=True) if stage in part.stages)
            allowed &= (sum(amounts) <= view.free).all(axis=0)
        for need in needs:
            allowed &= need.fits_alone
    for earlier, cards in zip(demand.parts, taken, strict=False):
        if demand.must_differ(earlier, demand.parts[len(taken)]):
            allowed &= ~cards
    if taken and demand.arrangement == "together":
        in_use = np.logical_or.reduce(taken)
        allowed &= in_use | (in_use.sum(axis=0) < demand.width)
    return allowed


def _may_fit(view: node_arrays.View, demand: pod_requests.Demand, needs: list[Need]) -> node_arrays.Flags:
    """False only where no assignment can exist, which spares most nodes the search."""
    possible: node_arrays.Flags = np.logical_and.reduce([need.fits_alone.any(axis=0) for need in needs])
    for stage in range(len(demand.stages)):
        running = [need for part, need in zip(demand.parts, needs, strict=True) if stage in part.stages]
        if not running:
            continue
        useful = np.logical_or.reduce([need.fits_alone for need in running])
        least = sum(np.where(need.fits_alone, need.amount, np.inf).min(axis=1) for need in running)
        possible &= (least <= (view.free * useful).sum(axis=1)).all(axis=0)
        if demand.arrangement == "apart":
            possible &= useful.sum(axis=0) >= len(running)
    possible &= np.logical_or.reduce([need.fits_alone for need in needs]).sum(axis=0) >= demand.width
    return possible
