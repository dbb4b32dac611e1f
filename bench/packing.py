"""How much GPU a strategy allocates on the five openb traces."""

import functools
import json
import pathlib
import statistics

import click

from bench.support import cores, openb
from cli.commands import simulate
from cli.simulation import experiment, workloads
from gpuslice.api import records

TRACES = ("default", "gpushare100", "multigpu50", "gpuspec33", "cpu250")


def _run(workload: workloads.Workload, strategy: records.Strategy, seed: int) -> experiment.Figures:
    return experiment.run(experiment.draw(workload, seed), strategy).figures


@click.command(help=__doc__)
@openb.option(required=True)
@click.option("--strategy", type=click.Choice(simulate.STRATEGIES), default="least-waste")
@simulate.seed_option(default="21-25")
def command(traces: pathlib.Path, strategy: records.Strategy, seeds: list[int]) -> None:
    loaded = {name: openb.load(traces, name) for name in TRACES}
    results = {}
    with cores.pool() as pool:
        started = {name: pool.map(functools.partial(_run, loaded[name], strategy), seeds) for name in TRACES}
        for name, pending in started.items():
            runs = list(pending)
            deviation = statistics.stdev(run.allocated_at_100 for run in runs) if len(runs) > 1 else 0
            results[name] = {**experiment.as_json(experiment.mean(runs)), "deviation": round(deviation, 3)}
            click.echo(
                f"{name:12} " + "  ".join(f"{key} {value:.2f}" for key, value in results[name].items())
            )
    click.echo(json.dumps({"benchmark": "packing", "strategy": strategy, "seeds": seeds, "traces": results}))
