"""least-waste against binpack on small clusters, with pods that leave, and with unequal shares.

Where pods leave, two more columns give what defragmenting reaches, and what free moves could.
"""

import functools
import heapq
import json
from typing import NamedTuple

import click
import numpy as np

from bench.support import cores, moving_clusters, synthetic
from cli.simulation import clusters, experiment, workloads
from gpuslice.api import records

_LIFETIMES = 5  # the length of a run with pods that leave, in mean lifetimes
_WARM_UP = 2


class Case(NamedTuple):
    nodes: int
    seeds: int  # more where a run is short and noisy
    leaving: bool = False
    independent: bool = False


CASES = {
    "4 nodes": Case(4, 200),
    "20 nodes": Case(20, 40),
    "4 nodes, independent": Case(4, 200, independent=True),
    "20 nodes, independent": Case(20, 40, independent=True),
    "100 nodes, independent": Case(100, 8, independent=True),
    "4 nodes, leaving": Case(4, 60, leaving=True),
    "20 nodes, leaving": Case(20, 20, leaving=True),
    "20 nodes, leaving, independent": Case(20, 20, leaving=True, independent=True),
    "100 nodes, leaving": Case(100, 4, leaving=True),
}


def with_departures(workload: workloads.Workload, strategy: records.Strategy, seed: int) -> float:
    return mean_allocated(workload, clusters.Cluster(workload.machines, strategy), seed)


def mean_allocated(workload: workloads.Workload, cluster: moving_clusters.Cluster, seed: int) -> float:
    """In percent, when arrivals would fill the cluster exactly if none were refused."""
    random = np.random.default_rng(seed)
    per_lifetime = workload.capacity / np.mean([shape.gpu for shape in workload.pods])
    running: list[tuple[float, str, float]] = []
    allocated, samples = 0.0, []
    for now in range(int(_LIFETIMES * per_lifetime)):
        while running and running[0][0] <= now:
            _, name, gpu = heapq.heappop(running)
            cluster.leave(name)
            allocated -= gpu
        shape, lifetime = workload.pods[random.integers(len(workload.pods))], random.exponential(per_lifetime)
        if cluster.arrive(f"pod-{now}", shape):
            heapq.heappush(running, (now + lifetime, f"pod-{now}", shape.gpu))
            allocated += shape.gpu
        if now >= _WARM_UP * per_lifetime:
            samples.append(allocated)
    return float(100 * np.mean(samples) / workload.capacity)


def allocated_by_both(case: Case, seed: int) -> list[float]:
    workload = synthetic.workload(case.nodes, seed, independent=case.independent)
    both: tuple[records.Strategy, ...] = ("least-waste", "binpack")
    if case.leaving:
        return [with_departures(workload, strategy, seed) for strategy in both]
    drawn = experiment.draw(workload, seed)
    return [experiment.run(drawn, strategy).figures.allocated_at_100 for strategy in both]


def with_moves(case: Case, seed: int) -> list[float]:
    """What defragmenting allocates, its moves and placed pods, and what one pool of everything allocates."""
    workload = synthetic.workload(case.nodes, seed, independent=case.independent)
    moving, pooled = (
        moving_clusters.Defragmented(workload.machines),
        moving_clusters.Pooled(workload.machines),
    )
    allocated = mean_allocated(workload, moving, seed)
    return [allocated, moving.moves, moving.placed, mean_allocated(workload, pooled, seed)]


@click.command(help=__doc__)
@click.option("--first-seed", type=click.IntRange(min=0), default=1000)
@click.option("--only", default="", metavar="TEXT", help="Only the cases whose name has this text.")
def command(first_seed: int, only: str = "") -> None:
    results = {}
    with cores.pool() as pool:
        for name, case in (pair for pair in CASES.items() if only in pair[0]):
            seeds = range(first_seed, first_seed + case.seeds)
            ours, binpack = np.array(list(pool.map(functools.partial(allocated_by_both, case), seeds))).T
            lead = ours - binpack
            row = results[name] = {
                "leastWaste": round(ours.mean(), 2),
                "binpack": round(binpack.mean(), 2),
                "lead": round(lead.mean(), 2),
                "standardError": round(lead.std(ddof=1) / np.sqrt(case.seeds), 2),
                "seeds": case.seeds,
            }
            if case.leaving:
                moved, moves, placed, bound = np.array(
                    list(pool.map(functools.partial(with_moves, case), seeds))
                ).T
                row |= {
                    "defragmented": round(moved.mean(), 2),
                    "defragmentedLead": round((moved - binpack).mean(), 2),
                    "defragmentedError": round((moved - binpack).std(ddof=1) / np.sqrt(case.seeds), 2),
                    "movesPer10": round(10 * moves.sum() / placed.sum(), 2),
                    "freeMoves": round(bound.mean(), 2),
                }
            click.echo(f"{name:31} " + "  ".join(f"{key} {value}" for key, value in row.items()))
    click.echo(json.dumps({"benchmark": "packing-elsewhere", "cases": results}))
