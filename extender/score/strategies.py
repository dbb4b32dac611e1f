"""Which of the cards and nodes that fit is best. Lower costs win, and the first of equals."""

from typing import Protocol

import numpy as np

from extender.framework import node_arrays, pod_requests

ONE_TERM: node_arrays.Floats = np.ones(1)
SMALL_CARD = 1e-12  # times a card's MiB, this is still less than one MiB of any card


class Strategy(Protocol):
    """`before` and `after` are what is free, in the shape of `View.free`.

    A node's cost is the sum of its terms by `weights`, the first of which is 1. Terms depend on that node
    alone, so they are kept until the node or the `edition` changes. Every cost must be finite.
    """

    edition: int

    def weights(self) -> node_arrays.Floats: ...

    def card_cost(
        self, view: node_arrays.View, before: node_arrays.Floats, after: node_arrays.Floats
    ) -> node_arrays.Floats: ...

    def node_cost(
        self, view: node_arrays.View, after: node_arrays.Floats, demand: pod_requests.Demand
    ) -> node_arrays.Floats: ...


def card_fill(view: node_arrays.View, free: node_arrays.Floats) -> node_arrays.Floats:
    """The mean of the granted parts of memory and of compute, from 0 to 1."""
    limit, left = view.limit[node_arrays.MEMORY_AND_CORE], free[node_arrays.MEMORY_AND_CORE]
    fill: node_arrays.Floats = ((limit - left) / np.maximum(limit, 1)).sum(axis=0) / 2
    return fill


def node_fill(view: node_arrays.View, free: node_arrays.Floats) -> node_arrays.Floats:
    """The mean fill of the node's usable cards."""
    fill: node_arrays.Floats = (card_fill(view, free) * view.open).sum(axis=0) / np.maximum(
        view.open.sum(axis=0), 1
    )
    return fill


class _Fixed:
    edition = 0

    def weights(self) -> node_arrays.Floats:
        return ONE_TERM


class Binpack(_Fixed):
    """The node that ends fullest; on it the fullest card, then the smallest."""

    def card_cost(
        self, view: node_arrays.View, before: node_arrays.Floats, after: node_arrays.Floats
    ) -> node_arrays.Floats:
        cost: node_arrays.Floats = SMALL_CARD * view.size_mib - card_fill(view, before)
        return cost

    def node_cost(
        self, view: node_arrays.View, after: node_arrays.Floats, demand: pod_requests.Demand
    ) -> node_arrays.Floats:
        return -node_fill(view, after)


class Spread(_Fixed):
    """The emptiest node; on it the emptiest card, then the smallest."""

    def card_cost(
        self, view: node_arrays.View, before: node_arrays.Floats, after: node_arrays.Floats
    ) -> node_arrays.Floats:
        cost: node_arrays.Floats = SMALL_CARD * view.size_mib + card_fill(view, before)
        return cost

    def node_cost(
        self, view: node_arrays.View, after: node_arrays.Floats, demand: pod_requests.Demand
    ) -> node_arrays.Floats:
        return node_fill(view, view.free)
