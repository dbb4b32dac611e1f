"""Sums the usable cards by model: what is free, and what of that is stranded as something else ran out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from extender.framework import node_arrays

# Less than these serves next to no pod. A CUDA context alone takes more than this of a card.
LEAST_CARD_MIB = 256
LEAST_CPU_MILLI = 100
LEAST_HOST_MIB = 128


class Amount(NamedTuple):
    memory_mib: float
    core: float


class Totals(NamedTuple):
    grantable: Amount
    free: Amount
    largest_free_mib: float
    stranded: dict[str, Amount]  # by cause


def by_model(view: node_arrays.View, kinds: Sequence[node_arrays.Kind]) -> dict[str, Totals]:
    """`kinds` are in the order of their numbers. A card counts under the first cause that it has."""
    free = np.maximum(view.free[node_arrays.MEMORY_AND_CORE], 0)
    host_cpu, host_memory = view.host
    causes = {
        "node_full": (host_cpu < LEAST_CPU_MILLI) | (host_memory < LEAST_HOST_MIB),
        "container_limit": view.free[node_arrays.CONTAINERS] < 1,
        "no_compute": free[node_arrays.CORE] < 1,
        "no_memory": free[node_arrays.MEMORY] < LEAST_CARD_MIB,
    }
    cause = np.select(list(causes.values()), list(range(len(causes))), len(causes))[view.open]
    models = {model: n for n, model in enumerate(dict.fromkeys(kind.model for kind in kinds))}
    model_of = np.array([models[kind.model] for kind in kinds])[view.kind]
    model, free = model_of[view.open], free[:, view.open]
    limit = view.limit[node_arrays.MEMORY_AND_CORE, view.open]
    found = {}
    for name, number in models.items():
        if not (view.size_mib[model_of == number] > 0).any():  # kinds outlive their cards
            continue
        its = model == number
        found[name] = Totals(
            _sum(limit, its),
            _sum(free, its),
            float(free[node_arrays.MEMORY, its].max(initial=0)),
            {text: _sum(free, its & (cause == n)) for n, text in enumerate(causes)},
        )
    return found


def _sum(amounts: node_arrays.Floats, chosen: node_arrays.Flags) -> Amount:
    return Amount(*amounts[:, chosen].sum(axis=1).tolist())
