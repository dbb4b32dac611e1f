"""Scores the nodes for a demand and chooses its cards, keeping the answers for nodes that do not change."""

import cachetools
import numpy as np

from extender.allocator import backtracking, greedy
from extender.framework import node_arrays, pod_info, pod_requests
from extender.score import forecasts, least_waste, strategies
from gpuslice.api import pod_allocations, records

MAX_PARTS = 256
# A step costs a few microseconds. Every node gets a short search before any gets a long one.
_SHORT_SEARCH = 4_000
_LONG_SEARCH = 24_000  # for up to 16 parts, and in proportion to the square for more
_STEPS_PER_POD = 400_000
_SETUP_STEPS = 250
_CACHE_BYTES = 96 * 2**20
_WORTH_GROUPING = 200
_MOST_CACHED = 1024
_MOST_SEARCHED = 64

# What full searches have found, by demand and node: the cards as they were, and an assignment or None.
# It holds for every copy of the fleet, so one thread can search for another.
Searches = dict[pod_requests.Demand, dict[str, tuple[tuple[node_arrays.CardState, ...], list[int] | None]]]


class _Scores:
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
    def __init__(
        self, fleet: node_arrays.Fleet, forecast: forecasts.Forecast, searches: Searches | None = None
    ) -> None:
        self._fleet, self._searches = fleet, searches
        self._strategies: dict[records.Strategy, strategies.Strategy] = {
            "least-waste": least_waste.LeastWaste(fleet, forecast),
            "binpack": strategies.Binpack(),
            "spread": strategies.Spread(),
        }
        self._cache = cachetools.LRUCache[pod_requests.Demand, _Scores](
            _CACHE_BYTES, lambda scores: min(max(scores.size, _CACHE_BYTES // _MOST_CACHED), _CACHE_BYTES)
        )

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
        scores = self._scores_for(demand, len(weights), strategy.edition)
        stale = rows[(self._fleet.changed > scores.judged_at)[rows]]
        if stale.size:
            scores.enter(stale, self._fit(stale, demand, strategy), self._fleet.version)
        if len(demand.parts) > 1:
            self._search(scores, demand, rows, quick=quick)
        cost = (
            scores.cost + weights[1:].astype(np.float32) @ scores.further if len(weights) > 1 else scores.cost
        )
        return cost.take(rows)

    def fits(self, demand: pod_requests.Demand, row: int) -> bool:
        scores = self._cache.get(demand)
        if (
            scores
            and scores.edition == self._strategies[demand.strategy].edition
            and row < scores.cost.size
            and scores.judged_at[row] >= self._fleet.changed[row]
            and np.isfinite(scores.cost[row])
        ):
            return True  # filter has just judged it
        return bool(np.isfinite(self.costs(demand, np.array([row]))[0]))

    def choice(self, demand: pod_requests.Demand, row: int) -> pod_info.Choice:
        """The cards behind a finite cost. Nothing may have changed since `costs` gave it."""
        node = self._fleet.nodes[row]
        shares: dict[str, list[records.Share]] = {}
        raised, exclusive, parts = {}, [], {}
        chosen = zip(demand.parts, self._cache[demand].cards[:, row].tolist(), strict=True)
        for part, position in sorted(chosen, key=lambda pair: pair[0].position):
            card, size_mib, limit, *_ = node.cards[position]
            memory_mib = pod_requests.memory_on([part.ask], size_mib)
            shares.setdefault(part.container, []).append(records.Share(card.uuid, memory_mib, part.ask.core))
            exclusive += [card.uuid] * part.ask.exclusive
            if card.mig:
                parts[card.uuid] = card.part
            if limit.memory_mib > card.memory_mib or limit.core > pod_allocations.WHOLE_CORE:
                raised[card.uuid] = records.Limit(limit.memory_mib, limit.core)
        containers = {name: tuple(its_shares) for name, its_shares in shares.items()}
        placement = records.Placement(
            containers, demand.policy, raised, demand.level, tuple(exclusive), parts=parts
        )
        return pod_info.Choice(self._fleet.names[row], placement)

    def _fit(
        self, rows: node_arrays.Indexes, demand: pod_requests.Demand, strategy: strategies.Strategy
    ) -> greedy.Fit:
        """Empty nodes are many and alike, so each kind is judged once."""
        if rows.size < _WORTH_GROUPING or demand.names_cards:
            return greedy.fit(self._fleet.view(rows), demand, strategy)
        unlike, group = self._fleet.unlike(rows)
        fit = greedy.fit(self._fleet.view(unlike), demand, strategy)
        return greedy.Fit(fit.terms[:, group], fit.cards[:, group])

    def _scores_for(self, demand: pod_requests.Demand, terms: int, edition: int) -> _Scores:
        rows = self._fleet.changed.size
        scores = self._cache.get(demand)
        if scores is None or scores.edition != edition or scores.cost.size != rows:
            scores = self._cache[demand] = _Scores(demand, terms, rows, edition)
        return scores

    def _search(
        self, scores: _Scores, demand: pod_requests.Demand, rows: node_arrays.Indexes, *, quick: bool
    ) -> None:
        """Settles undecided nodes, as far as one pod's share of the time allows."""
        self._recall(scores, demand, rows)
        cost = scores.cost[rows]
        undecided = rows[np.isnan(cost)].tolist()
        found = bool(np.isfinite(cost).any())
        spent = 0
        longest = min(_LONG_SEARCH * max(len(demand.parts), 16) ** 2 // 16**2, _STEPS_PER_POD)
        for steps in (_SHORT_SEARCH,) if quick else (_SHORT_SEARCH, longest):
            for row in undecided:
                # Once a node is known to fit, a better one is worth only a little more looking.
                if spent >= (_SHORT_SEARCH if found or quick else _STEPS_PER_POD):
                    return
                if np.isnan(scores.cost[row]) and scores.searched[row] < steps:
                    budget = backtracking.Budget(steps)
                    found |= self._search_node(scores, demand, row, budget, remember=not quick)
                    spent += _SETUP_STEPS + steps - budget.steps

    def _search_node(
        self,
        scores: _Scores,
        demand: pod_requests.Demand,
        row: int,
        budget: backtracking.Budget,
        *,
        remember: bool,
    ) -> bool:
        view = self._fleet.view(np.array([row]))
        scores.searched[row] = budget.steps
        try:
            cards = backtracking.search(view, demand, budget)
        except backtracking.OutOfSteps:
            return False
        if remember and self._searches is not None:
            if demand not in self._searches and len(self._searches) >= _MOST_SEARCHED:
                self._searches.clear()
            self._searches.setdefault(demand, {})[self._fleet.names[row]] = (
                self._fleet.nodes[row].cards,
                cards,
            )
        return self._settle(scores, demand, row, cards)

    def _recall(self, scores: _Scores, demand: pod_requests.Demand, rows: node_arrays.Indexes) -> None:
        if not (self._searches and (known := self._searches.get(demand))):
            return
        for row in rows[np.isnan(scores.cost[rows])].tolist():
            found = known.get(self._fleet.names[row])
            if found and found[0] == self._fleet.nodes[row].cards:
                self._settle(scores, demand, row, found[1])

    def _settle(
        self, scores: _Scores, demand: pod_requests.Demand, row: int, cards: list[int] | None
    ) -> bool:
        if cards is None:
            scores.cost[row] = greedy.NO_FIT
            return False
        view = self._fleet.view(rows := np.array([row]))
        fit = greedy.fit(view, demand, self._strategies[demand.strategy], np.array(cards)[:, None])
        scores.enter(rows, fit, self._fleet.version)
        return True


def cheapest(cost: node_arrays.Floats) -> int | None:
    if not cost.size:
        return None
    best = int(np.fmin(cost, np.inf).argmin())
    return best if np.isfinite(cost[best]) else None
