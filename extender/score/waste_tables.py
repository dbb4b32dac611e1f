"""Look-up tables of expected waste, built from a forecast. Amounts of GPU are in percent of a card."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from extender.framework import node_arrays, pod_requests
from gpuslice.api import records

CARD = 100
_OFFERS = 30  # how many arrivals a leftover is assumed to be offered
_CURVE_POINTS = 200
_MOST_LARGE_SHAPES = 32
_MOST_SIZES = 64

Sizes = tuple[tuple[tuple[int, int], float], ...]  # (memory, core) in percent, with its part of all shares


class Tables:
    def __init__(
        self,
        forecast: Mapping[pod_requests.Demand, float],
        kinds: Sequence[node_arrays.Kind],
        cards: node_arrays.Floats,
    ) -> None:
        """`cards` is how many there are of each kind."""
        shapes = [demand for demand in forecast if demand.parts]
        counts = np.array([forecast[shape] for shape in shapes])
        typical_mib = max(float(cards @ [kind.size_mib for kind in kinds]) / max(cards.sum(), 1), 1)
        wanted = np.array([_wanted(shape, typical_mib) for shape in shapes]).reshape(-1, 2)
        # Memory and compute count as much as they are asked for: compute that nobody wants is no waste.
        memory, core = counts @ wanted
        self.memory_weight = float(memory / (memory + core)) if shapes else 0.5
        gpu = wanted @ [self.memory_weight, 1 - self.memory_weight]
        all_gpu = max(float(counts @ gpu), 1e-9)
        demand_share = counts * gpu / all_gpu

        self.value = _value(self.memory_weight)
        asks: dict[records.Ask, float] = {}
        for shape in shapes:
            for ask in (running := shape.running_asks):
                asks[ask] = asks.get(ask, 0) + forecast[shape] / len(running)
        # By kind, then free memory and compute.
        self.fillable = np.stack([_fillable(_sizes(asks, kind), self.memory_weight) for kind in kinds])

        host = np.array([shape.host for shape in shapes], dtype=float).reshape(-1, 2)
        self.unfed = [_unfed_curve(need / gpu, demand_share) for need in host.T]

        suits = np.array([[_suits(shape, kind) for kind in kinds] for shape in shapes]).reshape(
            -1, len(kinds)
        )
        supply = suits @ cards / max(cards.sum(), 1)
        picky = (supply > 0) & (supply < 1)
        self.price: node_arrays.Floats = (demand_share[picky] / supply[picky]) @ suits[picky]

        whole = np.array([sum(map(pod_requests.is_whole, shape.running_asks)) for shape in shapes])
        large = [n for n in np.argsort(-demand_share, kind="stable") if whole[n] > 1][:_MOST_LARGE_SHAPES]
        self.large_cards: node_arrays.Floats = whole[large].astype(float)
        self.large_host: node_arrays.Floats = np.maximum(host[large], 1)
        self.large_suits: node_arrays.Floats = suits[large].astype(float)
        self.large_rate: node_arrays.Floats = counts[large] / all_gpu  # such pods per percent of GPU


def _wanted(shape: pod_requests.Demand, card_mib: float) -> tuple[float, float]:
    asks = shape.running_asks
    memory = sum(ask.memory_percent or min(CARD * ask.memory_mib / card_mib, CARD) for ask in asks)
    return memory, sum(ask.core for ask in asks)


def _suits(shape: pod_requests.Demand, kind: node_arrays.Kind) -> bool:
    ask = shape.parts[0].ask
    return max(ask.memory_mib, 1) <= kind.size_mib and all(
        kind.suits(selector) for selector in (*shape.selectors, ask.select)
    )


def _sizes(asks: Mapping[records.Ask, float], kind: node_arrays.Kind) -> Sizes:
    """The commonest asks as percents of what this kind of card can grant."""
    total = sum(asks.values())
    found: dict[tuple[int, int], float] = {}
    for ask, weight in asks.items():
        mib = ask.memory_mib or kind.size_mib * ask.memory_percent / CARD
        memory = max(int(CARD * mib / max(kind.limit_mib, 1) + 1e-9), 1)
        core = CARD * ask.core // max(kind.limit_core, 1)
        size = (CARD, CARD) if pod_requests.is_whole(ask) else (memory, core)
        if max(size) <= CARD:
            found[size] = found.get(size, 0) + weight / total
    return tuple(sorted(found.items(), key=lambda pair: -pair[1])[:_MOST_SIZES])


def _value(memory_weight: float) -> node_arrays.Floats:
    steps = np.arange(CARD + 1)
    return memory_weight * steps[:, None] + (1 - memory_weight) * steps


@functools.lru_cache(maxsize=64)
def _fillable(sizes: Sizes, memory_weight: float) -> node_arrays.Floats:
    """By free memory and compute: how much of it later pods can be expected to use."""
    value = _value(memory_weight)
    fillable = np.zeros_like(value)
    memory, core = np.array([size for size, _ in sizes], dtype=np.intp).reshape(-1, 2).T
    core_left = np.arange(CARD + 1) - core[:, None]
    chance = np.array([share for _, share in sizes])[:, None] * (core_left >= 0)
    # Every share has memory, so each row rests on earlier ones only.
    for free in range(memory.min(initial=CARD), CARD):
        fits = memory <= free
        gain = (
            value[memory[fits], core[fits]][:, None] + fillable[free - memory[fits][:, None], core_left[fits]]
        )
        any_fits = np.minimum(chance[fits].sum(axis=0), 1)
        mean_gain = (chance[fits] * gain).sum(axis=0) / np.maximum(any_fits, 1e-12)
        fillable[free] = mean_gain * (1 - (1 - any_fits) ** _OFFERS)
    fillable[CARD, CARD] = CARD
    return fillable


def _unfed_curve(
    need_per_gpu: node_arrays.Floats, demand_share: node_arrays.Floats
) -> tuple[node_arrays.Floats, node_arrays.Floats]:
    """By a node's CPU or host memory for each percent of fillable GPU: the part that it could not feed."""
    supply = np.linspace(0, 4 * (demand_share @ need_per_gpu) + 1, _CURVE_POINTS)
    needy = need_per_gpu > 0
    return supply, np.maximum(0, 1 - supply[:, None] / need_per_gpu[needy]) @ demand_share[needy]
