"""Chooses a node and cards for a demand. The scheduler's routes and every offline tool go through here."""

from typing import NamedTuple

import numpy as np

from extender import demands, fitting, fleets, searching, strategies
from gpuslice import records

MAX_PARTS = 256
_STEPS_PER_NODE = 30_000
_STEPS_PER_POD = 40 * _STEPS_PER_NODE
_OPTIONAL_SEARCHES = 16  # nodes searched for a better fit when another node is already known to fit
_SETUP_STEPS = 200


class Choice(NamedTuple):
    node: str
    placement: records.Placement


def costs(fleet: fleets.Fleet, demand: demands.Demand, rows: fleets.Indexes) -> fleets.Floats:
    """By row: the cost of placing there. It is finite only where the demand is known to fit."""
    if len(demand.parts) > MAX_PARTS:
        raise demands.Unplaceable(f"the pod asks for {len(demand.parts)} shares; the limit is {MAX_PARTS}")
    cost = fitting.fit(fleet.view(rows), demand, strategies.BY_NAME[demand.strategy]).cost
    found = bool(np.isfinite(cost).any())
    spent = 0
    for searched, index in enumerate(np.flatnonzero(np.isnan(cost))):
        if spent > (_STEPS_PER_NODE if found else _STEPS_PER_POD) or (
            found and searched >= _OPTIONAL_SEARCHES
        ):
            break
        budget = searching.Budget(_STEPS_PER_NODE)
        cost[index] = _searched(fleet.view(rows[index : index + 1]), demand, budget).cost[0]
        found |= bool(np.isfinite(cost[index]))
        spent += _SETUP_STEPS + _STEPS_PER_NODE - budget.steps
    return cost


def cheapest(cost: fleets.Floats) -> int | None:
    if not np.isfinite(cost).any():
        return None
    return int(np.nanargmin(cost))


def place_on(fleet: fleets.Fleet, demand: demands.Demand, row: int) -> Choice | None:
    view = fleet.view(np.array([row]))
    fit = fitting.fit(view, demand, strategies.BY_NAME[demand.strategy])
    if np.isnan(fit.cost[0]):
        fit = _searched(view, demand, searching.Budget(_STEPS_PER_NODE))
    if not np.isfinite(fit.cost[0]):
        return None
    shares: dict[str, list[records.Share]] = {}
    chosen = zip(demand.parts, fit.cards[:, 0].tolist(), strict=True)
    for part, card in sorted(chosen, key=lambda pair: pair[0].position):
        uuid = fleet.nodes[row].cards[card].card.uuid
        share = records.Share(uuid, int(view.memory_for(part.ask)[card, 0]), part.ask.core)
        shares.setdefault(part.container, []).append(share)
    containers = {name: tuple(each) for name, each in shares.items()}
    return Choice(fleet.names[row], records.Placement(containers, policy=demand.policy))


def _searched(view: fleets.View, demand: demands.Demand, budget: searching.Budget) -> fitting.Fit:
    no_cards = np.zeros((0, 1), dtype=np.intp)
    try:
        cards = searching.search(view, demand, budget)
    except searching.OutOfSteps:
        return fitting.Fit(np.array([fitting.UNDECIDED]), no_cards)
    if cards is None:
        return fitting.Fit(np.array([fitting.NO_FIT]), no_cards)
    return fitting.fit(view, demand, strategies.BY_NAME[demand.strategy], np.array(cards)[:, None])
