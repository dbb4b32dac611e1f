"""The experiment of Weng et al. (USENIX ATC 2023): pods arrive in random order and never leave."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from cli.simulation import clusters, workloads
from gpuslice.api import records

FULL_LOAD = 100.5  # the last load that rounds to 100%, and so the last that the figures depend on
OVERLOAD = 130.0
MOST_ARRIVALS = 5_000_000


class TooManyArrivals(ValueError):
    """The pods are so small beside the cluster that a run would not end."""


class Figures(msgspec.Struct, frozen=True, rename="camel"):
    """All in percent."""

    allocated_at_100: float
    lost_at_90: float
    multi_gpu_refused: float
    cpu_only_refused: float


class Outcome(NamedTuple):
    """`load` and `allocated` are in percent of all GPU, from the empty cluster on, after each arrival."""

    figures: Figures
    load: NDArray[np.float64]
    allocated: NDArray[np.float64]


def draw(workload: workloads.Workload, seed: int, load: float = FULL_LOAD) -> workloads.Workload:
    """The machines in a random order, and the pods that arrive until they have asked for `load` percent."""
    random = np.random.default_rng(seed)
    gpu = np.array([shape.gpu for shape in workload.pods])
    order = random.permutation(len(gpu))
    # Drawn for the highest load, so that a shorter run is the start of a longer one.
    most = OVERLOAD / 100 * workload.capacity
    if most / gpu.mean() > MOST_ARRIVALS:
        raise TooManyArrivals(
            f"over {MOST_ARRIVALS:,} such pods must arrive to fill the nodes; list fewer nodes"
        )
    while gpu[order].sum() < most:
        order = np.concatenate([order, random.choice(len(gpu), max(int(2 * most / gpu.mean()), 1))])
    order = order[100 * gpu[order].cumsum() <= load * workload.capacity]
    machines = [workload.machines[index] for index in random.permutation(len(workload.machines))]
    return workloads.Workload(machines, [workload.pods[index] for index in order])


def run(
    drawn: workloads.Workload, strategy: records.Strategy, advance: Callable[[], None] = lambda: None
) -> Outcome:
    cluster = clusters.Cluster(drawn.machines, strategy)
    placed = []
    for number, shape in enumerate(drawn.pods):
        placed.append(cluster.arrive(f"pod-{number}", shape) is not None)
        advance()
    return measure(drawn, placed)


def measure(drawn: workloads.Workload, placed: Sequence[bool]) -> Outcome:
    gpu = np.array([shape.gpu for shape in drawn.pods])
    cards = np.array([shape.cards for shape in drawn.pods])
    got = np.array(placed, dtype=bool)
    load, allocated = (100 * np.append(0, amounts.cumsum()) / drawn.capacity for amounts in (gpu, gpu * got))

    def refused(weight: NDArray[np.float64]) -> float:
        weight = weight * (load[1:] <= 100)
        return float(100 * weight[~got].sum() / weight.sum()) if weight.any() else 0.0

    # On a small cluster, one pod can carry the load past everything that rounds to 100.
    at_full = allocated[load.round() == 100]
    figures = Figures(
        allocated_at_100=float(at_full.mean() if at_full.size else allocated[load <= 100][-1]),
        lost_at_90=float((load - allocated)[load <= 90][-1]),
        multi_gpu_refused=refused(gpu * (cards > 1)),
        cpu_only_refused=refused((cards == 0).astype(float)),
    )
    return Outcome(figures, load, allocated)


def mean(figures: Sequence[Figures]) -> Figures:
    return Figures(*np.mean(list(map(msgspec.structs.astuple, figures)), axis=0).tolist())


def as_json(figures: Figures) -> dict[str, float]:
    return {key: round(value, 3) for key, value in msgspec.to_builtins(figures).items()}
