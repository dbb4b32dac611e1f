"""Chooses a node and cards for a demand. The scheduler's routes and every offline tool go through here."""

import collections
from typing import NamedTuple

import numpy as np

from extender.allocator import backtracking, greedy
from extender.framework import node_arrays, pod_requests
from extender.score import forecasts, least_waste, strategies
from gpuslice.api import pod_allocations, records

MAX_PARTS = 256
# A step costs a few microseconds. Every node gets a short search before any gets a long one.
_SHORT_SEARCH = 4_000
_LONG_SEARCH = 24_000  # for up to 16 parts, and in proportion to the square for more
_STEPS_PER_POD = 400_000
_SETUP_STEPS = 250
_SHEET_BYTES = 96 * 2**20
_WORTH_GROUPING = 200
_MOST_SHEETS = 1024


class Choice(NamedTuple):
    node: str
    placement: records.Placement


class _Sheet:
    """One demand's answers by row. Most nodes do not change between two pods of the same demand."""

    def __init__(self, demand: pod_requests.Demand, terms: int, rows: int, edition: int) -> None:
        self.edition = edition
        self.cost = np.zeros(rows)
        self.further = np.zeros((terms - 1, rows), dtype=np.float32)
        self.cards = np.zeros((len(demand.parts), rows), dtype=np.int8)
        self.judged_at = np.zeros(rows, dtype=np.intp)
        self.searched = np.zeros(rows, dtype=np.int32)  # the steps that were not enough to decide
        self.size = rows * (20 + 4 * len(self.further) + len(self.cards))

    def enter(self, rows: node_arrays.Indexes, fit: greedy.Fit, version: int) -> None:
        self.cost[rows] = fit.terms[0]
        self.further[:, rows] = fit.terms[1:]
        self.cards[:, rows] = fit.cards
        self.judged_at[rows] = version
        self.searched[rows] = 0


class Placer:
    def __init__(self, fleet: node_arrays.Fleet, forecast: forecasts.Forecast) -> None:
        self._fleet = fleet
        self._strategies: dict[records.Strategy, strategies.Strategy] = {
            "least-waste": least_waste.LeastWaste(fleet, forecast),
            "binpack": strategies.Binpack(),
            "spread": strategies.Spread(),
        }
        self._sheets: collections.OrderedDict[pod_requests.Demand, _Sheet] = collections.OrderedDict()
        self._bytes = 0

    def costs(
        self, demand: pod_requests.Demand, rows: node_arrays.Indexes, *, quick: bool = False
    ) -> node_arrays.Floats:
        """By row: the cost of placing there. It is finite only where the demand is known to fit."""
        if len(demand.parts) > MAX_PARTS:
            raise pod_requests.Unplaceable(
                f"the pod asks for {len(demand.parts)} shares; the limit is {MAX_PARTS}"
            )
        strategy = self._strategies[demand.strategy]
        weights = strategy.weights()
        sheet = self._sheet(demand, len(weights), strategy.edition)
        stale = rows[(self._fleet.changed > sheet.judged_at)[rows]]
        if stale.size:
            sheet.enter(stale, self._fit(stale, demand, strategy), self._fleet.version)
        if len(demand.parts) > 1:
            self._search(sheet, demand, rows, quick=quick)
        cost = sheet.cost + weights[1:].astype(np.float32) @ sheet.further if len(weights) > 1 else sheet.cost
        return cost.take(rows)

    def fits(self, demand: pod_requests.Demand, row: int) -> bool:
        sheet = self._sheets.get(demand)
        if (
            sheet
            and sheet.edition == self._strategies[demand.strategy].edition
            and row < sheet.cost.size
            and sheet.judged_at[row] >= self._fleet.changed[row]
            and np.isfinite(sheet.cost[row])
        ):
            return True  # filter has just judged it
        return bool(np.isfinite(self.costs(demand, np.array([row]))[0]))

    def choice(self, demand: pod_requests.Demand, row: int) -> Choice:
        """The cards behind a finite cost. Nothing may have changed since `costs` gave it."""
        node = self._fleet.nodes[row]
        shares: dict[str, list[records.Share]] = {}
        raised = {}
        chosen = zip(demand.parts, self._sheets[demand].cards[:, row].tolist(), strict=True)
        for part, position in sorted(chosen, key=lambda pair: pair[0].position):
            card, size_mib, limit, *_ = node.cards[position]
            memory_mib = pod_requests.memory_on([part.ask], size_mib)
            shares.setdefault(part.container, []).append(records.Share(card.uuid, memory_mib, part.ask.core))
            if limit.memory_mib > card.memory_mib or limit.core > pod_allocations.WHOLE_CORE:
                raised[card.uuid] = records.Limit(limit.memory_mib, limit.core)
        containers = {name: tuple(each) for name, each in shares.items()}
        return Choice(
            self._fleet.names[row], records.Placement(containers, demand.policy, raised, demand.level)
        )

    def _fit(
        self, rows: node_arrays.Indexes, demand: pod_requests.Demand, strategy: strategies.Strategy
    ) -> greedy.Fit:
        """Empty nodes are many and alike, so each kind is judged once."""
        if rows.size < _WORTH_GROUPING or demand.names_cards:
            return greedy.fit(self._fleet.view(rows), demand, strategy)
        unlike, group = self._fleet.unlike(rows)
        fit = greedy.fit(self._fleet.view(unlike), demand, strategy)
        return greedy.Fit(fit.terms[:, group], fit.cards[:, group])

    def _sheet(self, demand: pod_requests.Demand, terms: int, edition: int) -> _Sheet:
        rows = self._fleet.changed.size
        sheet = self._sheets.get(demand)
        if sheet is None or sheet.edition != edition or sheet.cost.size != rows:
            self._bytes -= sheet.size if sheet else 0
            sheet = self._sheets[demand] = _Sheet(demand, terms, rows, edition)
            self._bytes += sheet.size
        self._sheets.move_to_end(demand)
        while len(self._sheets) > (1 if self._bytes > _SHEET_BYTES else _MOST_SHEETS):
            self._bytes -= self._sheets.popitem(last=False)[1].size
        return sheet

    def _search(
        self, sheet: _Sheet, demand: pod_requests.Demand, rows: node_arrays.Indexes, *, quick: bool
    ) -> None:
        """Settles undecided nodes, as far as one pod's share of the time allows."""
        cost = sheet.cost[rows]
        undecided = rows[np.isnan(cost)].tolist()
        found = bool(np.isfinite(cost).any())
        spent = 0
        longest = min(_LONG_SEARCH * max(len(demand.parts), 16) ** 2 // 16**2, _STEPS_PER_POD)
        for steps in (_SHORT_SEARCH,) if quick else (_SHORT_SEARCH, longest):
            for row in undecided:
                # Once a node is known to fit, a better one is worth only a little more looking.
                if spent >= (_SHORT_SEARCH if found or quick else _STEPS_PER_POD):
                    return
                if np.isnan(sheet.cost[row]) and sheet.searched[row] < steps:
                    budget = backtracking.Budget(steps)
                    found |= self._search_node(sheet, demand, row, budget)
                    spent += _SETUP_STEPS + steps - budget.steps

    def _search_node(
        self, sheet: _Sheet, demand: pod_requests.Demand, row: int, budget: backtracking.Budget
    ) -> bool:
        rows = np.array([row])
        view = self._fleet.view(rows)
        sheet.searched[row] = budget.steps
        try:
            cards = backtracking.search(view, demand, budget)
        except backtracking.OutOfSteps:
            return False
        if cards is None:
            sheet.cost[row] = greedy.NO_FIT
            return False
        fit = greedy.fit(view, demand, self._strategies[demand.strategy], np.array(cards)[:, None])
        sheet.enter(rows, fit, self._fleet.version)
        return True


def cheapest(cost: node_arrays.Floats) -> int | None:
    if not cost.size:
        return None
    best = int(np.fmin(cost, np.inf).argmin())
    return best if np.isfinite(cost[best]) else None
