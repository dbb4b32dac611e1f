"""The default strategy: put a pod where it makes the least GPU unusable for the pods still to come."""

import numpy as np

from extender.framework import node_arrays, pod_requests
from extender.score import forecasts, strategies, waste_tables

CARD = waste_tables.CARD
_STRANDED_BY = (0.5, 0.2)  # a lack of CPU, and of host memory
_SCARCE_CARDS = 0.3
_TIGHT_NODE = 0.002
_TIGHT_CARD = 1e-6
# A small cluster sees too few pods to forecast the rare large ones, and has no second node for them.
# So it takes two precautions, which in a large one would only strand cards.
_SMALL_CLUSTER_CARDS = 1000
_FULL_NODE = 5000  # it favours full nodes, by this many percent of a card over its number of cards
_DEVIATIONS = 2  # and keeps room for this many standard deviations more large pods than it expects


class LeastWaste:
    def __init__(self, fleet: node_arrays.Fleet, forecast: forecasts.Forecast) -> None:
        self.edition = 0
        self._fleet = fleet
        self._forecast = forecast
        self._counted_at = 0
        self._rebuild()

    def weights(self) -> node_arrays.Floats:
        """Room for pods of several cards costs more as the whole cluster runs short of it."""
        fleet = self._fleet
        revised = self._forecast.revise(fleet.card_count)
        resized = len(fleet.kinds) != len(self._tables.price) or fleet.changed.size != self._spare.shape[1]
        if revised or resized:
            self._rebuild()
        tables = self._tables
        if not tables.large_cards.size:
            return strategies.ONE_TERM
        if (rows := np.flatnonzero(fleet.changed > self._counted_at)).size:
            view = fleet.view(rows)
            spare = np.vstack(
                [self._value(view, view.free).sum(axis=0), self._room(view, view.free, view.host)]
            )
            self._spare_total += (spare - self._spare[:, rows]).sum(axis=1)
            self._spare[:, rows] = spare
            self._counted_at = fleet.version
        free, room = self._spare_total[0], self._spare_total[1:]
        expected = tables.large_rate * max(free, 0)
        pressure = np.minimum(1, (expected + self._deviations * np.sqrt(expected)) / np.maximum(room, 1))
        return np.concatenate([strategies.ONE_TERM, CARD * tables.large_cards * pressure**2])

    def card_cost(
        self, view: node_arrays.View, before: node_arrays.Floats, after: node_arrays.Floats
    ) -> node_arrays.Floats:
        """The growth of the leftover that will stay unused. Of equals the fullest card, then the smallest."""
        value = self._value(view, before)
        growth = (self._value(view, after) - self._fillable(view, after)) - (
            value - self._fillable(view, before)
        )
        if (busy := (before[node_arrays.CORE] <= 0) & (after >= 0).all(axis=0)).any():
            # It would take compute from those it was granted to, so any other card that is in use is better.
            in_use = view.open & (before[node_arrays.CONTAINERS] < view.limit[node_arrays.CONTAINERS])
            growth += CARD * busy * (in_use & ~busy & (after >= 0).all(axis=0)).any(axis=0)
        cost: node_arrays.Floats = growth + _TIGHT_CARD * value + strategies.SMALL_CARD * view.size_mib
        return cost

    def node_cost(
        self, view: node_arrays.View, after: node_arrays.Floats, demand: pod_requests.Demand
    ) -> node_arrays.Floats:
        tables = self._tables
        value = self._value(view, view.free).sum(axis=0)
        fillable, still_fillable = self._fillable(view, view.free), self._fillable(view, after)
        usable, still_usable = fillable.sum(axis=0) + 1e-6, still_fillable.sum(axis=0) + 1e-6
        host_after = np.maximum(view.host - np.array(demand.host)[:, None], 0)

        cost = (self._value(view, after).sum(axis=0) - still_usable) - (value - usable)
        for weight, curve, now, left in zip(_STRANDED_BY, tables.unfed, view.host, host_after, strict=True):
            stranded = still_usable * np.interp(left / still_usable, *curve)
            cost += weight * (stranded - usable * np.interp(now / usable, *curve))
        cost += _SCARCE_CARDS * (tables.price[view.kind] * (fillable - still_fillable)).sum(axis=0)
        cost += _TIGHT_NODE * value
        if self._full_node:
            cost -= self._full_node * strategies.node_fill(view, after)
        if not tables.large_cards.size:
            return np.atleast_2d(cost)
        return np.vstack([cost, self._room(view, view.free, view.host) - self._room(view, after, host_after)])

    def _rebuild(self) -> None:
        fleet = self._fleet
        self.edition += 1
        self._tables = waste_tables.Tables(self._forecast.weights, list(fleet.kinds), fleet.cards_by_kind())
        small = 0 < fleet.card_count <= _SMALL_CLUSTER_CARDS
        self._full_node = _FULL_NODE / fleet.card_count if small else 0
        self._deviations = _DEVIATIONS if small else 0
        # By node: its free GPU, then its room for each large shape.
        self._spare = np.zeros((1 + self._tables.large_cards.size, fleet.changed.size))
        self._spare_total = np.zeros(len(self._spare))
        self._counted_at = 0

    def _value(self, view: node_arrays.View, free: node_arrays.Floats) -> node_arrays.Floats:
        value: node_arrays.Floats = self._tables.value.take(view.cell(free))
        return value

    def _fillable(self, view: node_arrays.View, free: node_arrays.Floats) -> node_arrays.Floats:
        fillable: node_arrays.Floats = self._tables.fillable.take(
            view.kind * (CARD + 1) ** 2 + view.cell(free)
        )
        return fillable

    def _room(
        self, view: node_arrays.View, free: node_arrays.Floats, host: node_arrays.Floats
    ) -> node_arrays.Floats:
        """By large shape and node: how many such pods the node could still take."""
        tables = self._tables
        untouched = view.open & (free[node_arrays.CONTAINERS] == view.limit[node_arrays.CONTAINERS])
        nodes, kinds = untouched.shape[1], len(tables.price)
        by_kind = np.bincount((view.kind * nodes + np.arange(nodes))[untouched], minlength=kinds * nodes)
        room: node_arrays.Floats = (
            tables.large_suits @ by_kind.reshape(kinds, nodes) / tables.large_cards[:, None]
        )
        for left, need in zip(host, tables.large_host.T, strict=True):
            np.minimum(room, left / need[:, None], out=room)
        return np.floor(room, out=room)
