"""For a container of several cards: prefers those joined by NVLink, then those on one NUMA node."""

import numpy as np

from extender.framework import node_arrays

_OFF_NVLINK = 2e4  # each outweighs any strategy's cost for a card
_OFF_NUMA = 1e4


def penalty(
    view: node_arrays.View, usable: node_arrays.Flags, siblings: list[node_arrays.Indexes], wanted: int
) -> node_arrays.Floats:
    """`siblings` are the cards that the container has so far, by node, out of `wanted`."""
    linked, near = ((group[:, None] == group[None]) & (group >= 0) for group in (view.nvlink, view.numa))
    if siblings:
        is_sibling = np.logical_or.reduce([np.arange(len(usable))[:, None] == card for card in siblings])
        on_nvlink, on_numa = ((pairs & is_sibling).any(axis=1) for pairs in (linked, near))
    else:  # the first card decides the group, so that must have room for the rest
        on_nvlink = (linked & usable).sum(axis=1) >= wanted
        on_numa = (near & usable & (linked | ~on_nvlink[:, None])).sum(axis=1) >= wanted
    cost: node_arrays.Floats = _OFF_NVLINK * ~on_nvlink + _OFF_NUMA * ~on_numa
    return cost
