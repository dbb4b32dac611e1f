"""What pods have asked for lately, as a guess at what they will ask for next."""

import collections
import copy
import heapq

from extender.framework import pod_requests

_MOST_SHAPES = 512
_SHORTEST_HALF_LIFE = 500


class Forecast:
    """`weights` counts arrivals by demand. It is revised only now and then, as tables are built from it."""

    def __init__(self) -> None:
        self.weights: dict[pod_requests.Demand, float] = {}
        self._total = 0.0
        self._fresh: collections.Counter[pod_requests.Demand] = collections.Counter()
        self._arrivals = 0

    def copy(self) -> "Forecast":
        twin = copy.copy(self)
        twin._fresh = self._fresh.copy()
        return twin

    def observe(self, demand: pod_requests.Demand) -> None:
        self._fresh[demand] += 1
        self._arrivals += 1
        if len(self._fresh) > 8 * _MOST_SHAPES:  # nothing has asked for a revision, and memory must not grow
            self._fresh = collections.Counter(dict(self._fresh.most_common(_MOST_SHAPES)))

    def revise(self, cards: int) -> bool:
        """Takes in the arrivals once they add a quarter. A weight halves as one pod per card arrives."""
        if self._arrivals <= self._total / 4:
            return False
        fading = 0.5 ** (self._arrivals / max(cards, _SHORTEST_HALF_LIFE))
        weights = {demand: weight * fading for demand, weight in self.weights.items()}
        for demand, count in self._fresh.items():
            weights[demand] = weights.get(demand, 0) + count
        self.weights = dict(heapq.nlargest(_MOST_SHAPES, weights.items(), key=lambda pair: pair[1]))
        self._total = self._total * fading + self._arrivals
        self._fresh.clear()
        self._arrivals = 0
        return True
