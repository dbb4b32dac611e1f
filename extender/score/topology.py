"""For a container of several cards: prefers those joined by NVLink, then those on one NUMA node."""

import numpy as np

from extender.framework import node_arrays

OFF_NVLINK = 2e4  # each outweighs any strategy's cost for a card or a node
_OFF_NUMA = 1e4


def penalty(
    view: node_arrays.View, usable: node_arrays.Flags, siblings: list[node_arrays.Indexes], wanted: int
) -> node_arrays.Floats:
    """`siblings` are the cards that the container has so far, by node, out of `wanted`."""
    linked, near = _pairs(view.nvlink), _pairs(view.numa)
    if siblings:
        is_sibling = np.logical_or.reduce([np.arange(len(usable))[:, None] == card for card in siblings])
        on_nvlink, on_numa = ((pairs & is_sibling).any(axis=1) for pairs in (linked, near))
    else:  # the first card decides the group, so that must have room for the rest
        on_nvlink = (linked & usable).sum(axis=1) >= wanted
        on_numa = (near & usable & (linked | ~on_nvlink[:, None])).sum(axis=1) >= wanted
    cost: node_arrays.Floats = OFF_NVLINK * ~on_nvlink + _OFF_NUMA * ~on_numa
    return cost


def are_linked(view: node_arrays.View, cards: node_arrays.Indexes) -> node_arrays.Flags:
    """By node: whether NVLink joins all of these cards."""
    groups = np.take_along_axis(view.nvlink, cards, axis=0)
    linked: node_arrays.Flags = ((groups == groups[0]) & (groups >= 0)).all(axis=0)
    return linked


def most_linked(view: node_arrays.View, cards: node_arrays.Flags) -> node_arrays.Indexes:
    """By node: how many of these cards NVLink joins at most."""
    most: node_arrays.Indexes = (_pairs(view.nvlink) & cards).sum(axis=1).max(axis=0)
    return most


def _pairs(group: node_arrays.Floats) -> node_arrays.Flags:
    pairs: node_arrays.Flags = (group[:, None] == group[None]) & (group >= 0)
    return pairs
