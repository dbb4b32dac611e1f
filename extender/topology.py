"""For a container of several cards: prefers those joined by NVLink, then those on one NUMA node."""

import numpy as np

from extender import fleets

_OFF_NVLINK = 2e4  # each outweighs any strategy's cost for a card
_OFF_NUMA = 1e4


def penalty(
    view: fleets.View, usable: fleets.Flags, siblings: list[fleets.Indexes], wanted: int
) -> fleets.Floats:
    """`siblings` are the cards that the container has so far, by node, out of `wanted`."""
    cost = np.zeros(usable.shape)
    for group, weight in ((view.nvlink, _OFF_NVLINK), (view.numa, _OFF_NUMA)):
        if siblings:
            joined = np.logical_or.reduce(
                [group == np.take_along_axis(group, each[None], 0) for each in siblings]
            )
        else:  # the first card decides the group, so it must have room for the rest
            joined = ((group[:, None] == group[None]) & usable[None]).sum(axis=1) >= wanted
        cost += weight * ~(joined & (group >= 0))
    return cost
