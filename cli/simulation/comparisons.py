"""Runs a trace under each strategy and seed, and prints the figures."""

import json
import pathlib
import sys
from collections.abc import Sequence

import click
import msgspec
from rich import console, progress

from cli.simulation import experiment, plots, traces, workloads
from gpuslice.api import records, selection
from gpuslice.text import spelling

_HEADINGS = ("allocated at 100%", "lost at 90%", "multi-GPU refused", "CPU-only refused")


def show(
    nodes: pathlib.Path,
    pods: pathlib.Path,
    strategies: Sequence[records.Strategy],
    seeds: Sequence[int],
    plot: pathlib.Path | None,
    *,
    as_json: bool,
) -> None:
    if plot:
        plots.check(plot)
    workload = traces.load(nodes, pods)
    _warn_of_absent_models(workload, pods)
    try:
        draws = [
            experiment.draw(workload, seed, experiment.OVERLOAD if plot else experiment.FULL_LOAD)
            for seed in seeds
        ]
    except experiment.TooManyArrivals as error:
        raise click.ClickException(f"{pods}: {error}") from error
    outcomes = _run(draws, strategies)
    means = {name: experiment.mean([run.figures for run in runs]) for name, runs in outcomes.items()}
    if as_json:
        results = [{"strategy": name, "seeds": seeds, **experiment.as_json(means[name])} for name in means]
        click.echo(json.dumps(results[0] if len(results) == 1 else results, indent=2))
    else:
        click.echo("  ".join([f"{'strategy':11}", *_HEADINGS]))
        for name, figures in means.items():
            values = zip(msgspec.structs.astuple(figures), _HEADINGS, strict=True)
            click.echo(
                "  ".join([f"{name:11}", *(f"{value:.2f}%".rjust(len(head)) for value, head in values)])
            )
    if plot:
        plots.save(outcomes, plot)


def _run(
    draws: Sequence[workloads.Workload], strategies: Sequence[records.Strategy]
) -> dict[str, list[experiment.Outcome]]:
    outcomes: dict[str, list[experiment.Outcome]] = {}
    terminal = console.Console(stderr=True, quiet=not sys.stderr.isatty())
    with progress.Progress(console=terminal, transient=True, disable=terminal.quiet) as bar:
        task = bar.add_task("", total=len(strategies) * sum(len(drawn.pods) for drawn in draws))
        for strategy in strategies:
            bar.update(task, description=strategy)
            outcomes[strategy] = [
                experiment.run(drawn, strategy, lambda: bar.advance(task)) for drawn in draws
            ]
    return outcomes


def _warn_of_absent_models(workload: workloads.Workload, pods: pathlib.Path) -> None:
    present = sorted({machine.model for machine in workload.machines if machine.cards})
    for model in sorted({model for shape in workload.pods for model in shape.models}):
        if not any(selection.names_model(model, known) for known in present):
            advice = spelling.advice(model, present)
            click.echo(
                f"Warning: {pods}: no node has the gpu_spec {spelling.quote(model)}; {advice}", err=True
            )
