"""How long training jobs wait, on three of ElasticFlow's clusters, beside "whatever fits"."""

import json
import math
import pathlib
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import click

from bench.support import cores, job_replay
from cli.simulation import csv_reader
from gpuslice.text import yaml_reader
from policies.api import policy_set, schema

NODES = {"cluster02": 18, "cluster03": 32, "cluster06": 18}
_HOUR = 3600
_TEAMS = 4  # the traces have no tenants, so the jobs are dealt out to these in turn
_MOST_SECONDS = 10**9
_SIZES = {"small": range(1, 8), "eight": range(8, 9), "gang": range(9, 10**6)}


class Variant(NamedTuple):
    reserve_after: int = schema.Settings().reserve_after
    lending: bool = True  # the jobs say that they are safe to evict
    queues: bool = False


_BASELINE, _DEFAULT = "whatever fits", "gpuslice"
_FEATURES = {
    "no room kept": Variant(_MOST_SECONDS),
    "no lending": Variant(lending=False),
    f"{_TEAMS} queues": Variant(queues=True),
}


def load(path: pathlib.Path, nodes: int) -> list[job_replay.Job]:
    jobs = []
    for row in csv_reader.read(path, ("submission_time", "duration", "num_gpu")):
        cards = row.number("num_gpu", nodes * job_replay.CARDS_PER_NODE)
        if not cards or (cards > job_replay.CARDS_PER_NODE and cards % job_replay.CARDS_PER_NODE):
            raise row.error("num_gpu", "write a number from 1 to 8, or a multiple of 8")
        arrival, duration = (row.number(column, _MOST_SECONDS) for column in ("submission_time", "duration"))
        jobs.append(job_replay.Job(arrival, duration, cards))
    for size, among in _SIZES.items():
        if not any(job.cards in among for job in jobs):
            raise yaml_reader.DocumentError(str(path), None, f"it has no job of size {size!r}; add some")
    return [job._replace(namespace=f"team-{n % _TEAMS}") for n, job in enumerate(sorted(jobs))]


def replay(jobs: Sequence[job_replay.Job], nodes: int, variant: Variant | None) -> dict[str, float]:
    """The waits are in hours."""
    cards = nodes * job_replay.CARDS_PER_NODE
    if variant:
        teams = sorted({job.namespace for job in jobs}) if variant.queues else ()
        guarantee = schema.Amounts(cards=cards / _TEAMS)
        queues = [schema.Queue(team, match=schema.QueueMatch((team,)), guarantee=guarantee) for team in teams]
        policies = policy_set.PolicySet([schema.Settings(reserve_after=variant.reserve_after), *queues])
        outcome = job_replay.Replay(jobs, nodes, policies, evictable=variant.lending).run()
    else:
        outcome = job_replay.whatever_fits(jobs, nodes)
    if any(map(math.isnan, outcome.waits)):
        raise click.ClickException(f"some jobs never started under {variant}")
    waits, figures = list(zip(jobs, outcome.waits, strict=True)), {}
    for size, among in _SIZES.items():
        hours = sorted(wait / _HOUR for job, wait in waits if job.cards in among)
        figures[f"{size}Mean"], figures[f"{size}Median"] = statistics.mean(hours), statistics.median(hours)
        figures[f"{size}P99"] = hours[len(hours) * 99 // 100]
    # Up to the last arrival, as after it the cluster only drains. Lost work does not count.
    first, last = jobs[0].arrival, jobs[-1].arrival
    work = sum(job.cards * min(job.duration, max(last - job.arrival - wait, 0)) for job, wait in waits)
    return figures | {
        "allocatedPercent": 100 * work / (cards * max(last - first, 1)),
        "evictions": outcome.evictions,
        "lostCardHours": outcome.lost_card_seconds / _HOUR,
    }


def _line(cluster: str, name: str, figures: dict[str, float]) -> str:
    waits = (
        f"{size} " + "/".join(f"{figures[size + part]:.1f}" for part in ("Mean", "Median", "P99"))
        for size in _SIZES
    )
    return (
        f"{cluster} {name:18}" + "".join(f"{wait:24}" for wait in waits) + f"allocated "
        f"{figures['allocatedPercent']:.1f}%, {figures['evictions']} evictions, "
        f"{figures['lostCardHours']:.0f} card-hours lost"
    )


@click.command(help=__doc__)
@click.option(
    "--traces",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=pathlib.Path),
    help="The folder that has cluster02.csv, cluster03.csv and cluster06.csv.",
)
@click.option("--features", is_flag=True, help="Also replay with each feature turned on or off.")
@click.option(
    "--reserve-after",
    "hours",
    type=click.FloatRange(0, 10_000),
    multiple=True,
    metavar="HOURS",
    help="Also replay with this reserveAfter. It may be repeated.",
)
def command(traces: pathlib.Path, features: bool, hours: tuple[float, ...]) -> None:
    variants = {_BASELINE: None, _DEFAULT: Variant(), **(_FEATURES if features else {})}
    variants |= {f"kept after {after:g} h": Variant(round(after * _HOUR)) for after in hours}
    loaded = {cluster: load(traces / f"{cluster}.csv", nodes) for cluster, nodes in NODES.items()}
    results: dict[str, dict[str, dict[str, float]]] = {cluster: {} for cluster in NODES}
    click.echo("Waits in hours, as mean/median/p99. Small jobs have under 8 cards, and gangs over 8.")
    with cores.pool() as pool:
        started = {
            (cluster, name): pool.submit(replay, loaded[cluster], nodes, variant)
            for cluster, nodes in NODES.items()
            for name, variant in variants.items()
        }
        for (cluster, name), pending in started.items():
            results[cluster][name] = pending.result()
            click.echo(_line(cluster, name, results[cluster][name]))

    def ratios(name: str) -> dict[str, float]:
        return {
            f"{figure}Ratio": round(
                max(its[name][figure] / max(its[_BASELINE][figure], 1 / _HOUR) for its in results.values()), 2
            )
            for figure in ("gangP99", "smallMean", "eightMean")
        }

    others = {name: ratios(name) for name in list(variants)[2:]}
    click.echo(json.dumps({"benchmark": "queues", **ratios(_DEFAULT), "others": others}))
