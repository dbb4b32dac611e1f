"""Chooses a node and cards for a demand. The scheduler's routes and every offline tool go through here."""

from typing import NamedTuple

import numpy as np

from extender import demands, fitting, fleets, searching, strategies
from gpuslice import records

MAX_PARTS = 256
# A step costs a few microseconds. Every node gets a short search before any gets a long one.
_SHORT_SEARCH = 4_000
_LONG_SEARCH = 60_000
_STEPS_PER_POD = 400_000
_SETUP_STEPS = 250


class Choice(NamedTuple):
    node: str
    placement: records.Placement


def costs(
    fleet: fleets.Fleet, demand: demands.Demand, rows: fleets.Indexes, *, quick: bool = False
) -> fleets.Floats:
    """By row: the cost of placing there. It is finite only where the demand is known to fit."""
    if len(demand.parts) > MAX_PARTS:
        raise demands.Unplaceable(f"the pod asks for {len(demand.parts)} shares; the limit is {MAX_PARTS}")
    cost = fitting.fit(fleet.view(rows), demand, strategies.BY_NAME[demand.strategy]).cost
    found = bool(np.isfinite(cost).any())
    spent = 0
    for steps in (_SHORT_SEARCH,) if quick else (_SHORT_SEARCH, _LONG_SEARCH + len(demand.parts) ** 2):
        for index in np.flatnonzero(np.isnan(cost)):
            # Once a node is known to fit, a better one is worth only a little more looking.
            if spent >= (_SHORT_SEARCH if found or quick else _STEPS_PER_POD):
                return cost
            budget = searching.Budget(steps)
            cost[index] = _searched(fleet.view(rows[index : index + 1]), demand, budget).cost[0]
            found |= bool(np.isfinite(cost[index]))
            spent += _SETUP_STEPS + steps - budget.steps
    return cost


def cheapest(cost: fleets.Floats) -> int | None:
    if not np.isfinite(cost).any():
        return None
    return int(np.nanargmin(cost))


def place_on(fleet: fleets.Fleet, demand: demands.Demand, row: int) -> Choice | None:
    view = fleet.view(np.array([row]))
    fit = fitting.fit(view, demand, strategies.BY_NAME[demand.strategy])
    if np.isnan(fit.cost[0]):
        fit = _searched(view, demand, searching.Budget(_LONG_SEARCH + len(demand.parts) ** 2))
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
