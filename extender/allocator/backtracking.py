"""Searches the assignments of a pod's parts to one node's cards, so that a pod that can fit does."""

import numpy as np

from extender.allocator import greedy
from extender.framework import node_arrays, pod_requests

Amount = tuple[int, ...]  # memory, core and containers

_LARGEST_BITSET = 2**18
_ALL_BITS = (1 << _LARGEST_BITSET) - 1


class OutOfSteps(Exception):
    """Bin packing has no quick answer in general, and the scheduler must get one."""


class Budget:
    """Counts steps, not seconds, so that the same question always gets the same answer."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OutOfSteps


def search(view: node_arrays.View, demand: pod_requests.Demand, budget: Budget) -> list[int] | None:
    """A card for each part on the view's only node, or None if there is no such assignment."""
    state = _Search(view, demand, budget)
    return [state.positions[card] for card in state.chosen] if state.extend() else None


class _Search:
    def __init__(self, view: node_arrays.View, demand: pod_requests.Demand, budget: Budget) -> None:
        self.chosen: list[int] = []
        self._demand = demand
        self._budget = budget
        self._max_cards = demand.max_cards
        parts = demand.parts
        budget.spend(len(parts) ** 2)
        needs = greedy.needs_of(view, demand)
        # Only the cards that some part fits on take part.
        self.positions: list[int] = np.flatnonzero(
            np.any([need.fits_alone for need in needs], axis=0)
        ).tolist()
        # By part: what it takes on each card where it fits alone.
        self._options: list[dict[int, Amount]] = [
            {
                card: tuple(amount)
                for card, amount in enumerate(need.amount[:, self.positions, 0].T.astype(int).tolist())
                if need.fits_alone[self.positions[card], 0]
            }
            for need in needs
        ]
        free: list[Amount] = list(map(tuple, view.free[:, self.positions, 0].T.astype(int).tolist()))
        self._free = [list(free) for _ in demand.stages]
        self._conflicts = [
            [earlier for earlier in range(index) if demand.must_differ(parts[earlier], part)]
            for index, part in enumerate(parts)
        ]
        # Cards that every part sees alike can stand in for each other.
        self._nvlink: list[float] = (view.nvlink[self.positions, 0] * demand.linked).tolist()
        looks = [
            (self._nvlink[card], *(options.get(card) for options in self._options))
            for card in range(len(free))
        ]
        self._kind = [looks.index(look) for look in looks]
        # Who is on a card matters later only if it keeps a later part off, or counts against `together`.
        self._watched = [
            sorted({other for others in self._conflicts[index:] for other in others if other < index})
            if demand.arrangement != "together"
            else list(range(index))
            for index in range(len(parts))
        ]
        self._remaining = [self._least_needed_from(index) for index in range(len(parts))]
        self._sums: dict[tuple[int, int, int], int] = {}
        self._fills: dict[tuple[int, int, int, int], int] = {}
        self._dead_ends: set[tuple[object, ...]] = set()

    def extend(self) -> bool:
        """Places the parts that are not in `chosen` yet, or leaves it as it was."""
        index = len(self.chosen)
        if index == len(self._options):
            return True
        self._budget.spend(len(self._kind))
        states = self._card_states(index)
        position = (index, *sorted(states))
        if position in self._dead_ends or not self._has_room(index):
            return False
        tried = set()
        for card in self._candidates(index):
            if states[card] in tried:
                continue
            tried.add(states[card])
            self._take(index, card, 1)
            self.chosen.append(card)
            if self.extend():
                return True
            self._take(index, self.chosen.pop(), -1)
        self._dead_ends.add(position)
        return False

    def _card_states(self, index: int) -> list[tuple[object, ...]]:
        """All that the rest of the search can tell about each card."""
        parts_on = [0] * len(self._kind)
        for earlier in self._watched[index]:
            parts_on[self.chosen[earlier]] |= 1 << earlier
        return list(zip(self._kind, parts_on, *self._free, strict=True))

    def _candidates(self, index: int) -> list[int]:
        """The cards that can take a part now: first those whose leftover the later parts could best fill."""
        barred = {self.chosen[other] for other in self._conflicts[index]}
        if self._demand.linked:
            barred |= self._not_linked(index)
        in_use = set(self.chosen)
        stages = [self._free[stage] for stage in self._demand.parts[index].stages]
        cards = [
            card
            for card, (memory, core, containers) in self._options[index].items()
            if card not in barred
            and (card in in_use or len(in_use) < self._max_cards)
            and all(
                free[card][0] >= memory and free[card][1] >= core and free[card][2] >= containers
                for free in stages
            )
        ]

        def waste(card: int) -> tuple[int, Amount]:
            free = stages[-1][card]
            left = free[node_arrays.MEMORY] - self._options[index][card][node_arrays.MEMORY]
            return left - self._fillable(index + 1, self._kind[card], node_arrays.MEMORY, left), free

        return sorted(cards, key=waste)

    def _not_linked(self, index: int) -> set[int]:
        """The cards that NVLink does not join to those which the part's container has so far."""
        parts = self._demand.parts
        siblings = (
            card
            for part, card in zip(parts, self.chosen, strict=False)
            if part.container == parts[index].container
        )
        wanted = {self._nvlink[card] for card in siblings}
        return {
            card for card, group in enumerate(self._nvlink) if wanted and (group < 0 or group not in wanted)
        }

    def _take(self, index: int, card: int, sign: int) -> None:
        memory, core, containers = self._options[index][card]
        for stage in self._demand.parts[index].stages:
            free = self._free[stage][card]
            self._free[stage][card] = (
                free[0] - sign * memory,
                free[1] - sign * core,
                free[2] - sign * containers,
            )

    def _least_needed_from(self, index: int) -> tuple[Amount, Amount, int]:
        """Of the running pod's parts from here on: the smallest amounts, their sums, and their number."""
        last = len(self._free) - 1
        least = [
            tuple(map(min, zip(*options.values(), strict=True)))
            for part, options in zip(self._demand.parts[index:], self._options[index:], strict=True)
            if last in part.stages and options
        ]
        columns = list(zip(*least, strict=True))
        return tuple(map(min, columns)), tuple(map(sum, columns)), len(least)

    def _has_room(self, index: int) -> bool:
        """False if the rest cannot fit, counting of each card only what the remaining parts could fill."""
        smallest, total, count = self._remaining[index]
        if not count:
            return True
        memory = core = places = 0
        for kind, (free_memory, free_core, containers) in zip(self._kind, self._free[-1], strict=True):
            room = min(
                free_memory // smallest[0], free_core // smallest[1] if smallest[1] else count, containers
            )
            if room > 0:
                memory += self._fillable(index, kind, node_arrays.MEMORY, free_memory)
                core += self._fillable(index, kind, node_arrays.CORE, free_core)
                places += room
        return memory >= total[0] and core >= total[1] and places >= count

    def _fillable(self, index: int, card: int, dimension: int, free: int) -> int:
        """The largest sum of remaining parts that is at most `free`."""
        if not 0 < free < _LARGEST_BITSET:
            return max(free, 0)
        key = (index, card, dimension, free)
        if key not in self._fills:
            self._budget.spend(1)
            self._fills[key] = (self._reachable(index, card, dimension) & ((2 << free) - 1)).bit_length() - 1
        return self._fills[key]

    def _reachable(self, index: int, card: int, dimension: int) -> int:
        """Bit n is set if some of the remaining parts add up to n on that card."""
        if index == len(self._options):
            return 1
        key = (index, card, dimension)
        if key not in self._sums:
            sums = self._reachable(index + 1, card, dimension)
            amount = self._options[index][card][dimension] if card in self._options[index] else 0
            if amount < _LARGEST_BITSET:
                sums = (sums | sums << amount) & _ALL_BITS
            self._sums[key] = sums
        return self._sums[key]
