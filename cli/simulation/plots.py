"""Draws allocation against load. matplotlib is optional, so it is loaded only when it draws."""

import importlib.util
import pathlib
from collections.abc import Mapping, Sequence

import click
import numpy as np

from cli.simulation import experiment

_SUFFIXES = (".png", ".svg", ".pdf")
_CLOSE_UP_FROM = 80


def check(path: pathlib.Path) -> None:
    """Fails before a long run, not after it."""
    if not importlib.util.find_spec("matplotlib"):
        raise click.ClickException("--plot needs matplotlib, the extra `plot`; run `pip install matplotlib`")
    if path.suffix.lower() not in _SUFFIXES:
        raise click.ClickException(f"cannot draw {path}; end its name with one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise click.ClickException(f"cannot write {path}; create the directory {path.parent} first")


def save(outcomes: Mapping[str, Sequence[experiment.Outcome]], path: pathlib.Path) -> None:
    from matplotlib import figure

    picture = figure.Figure(figsize=(10, 4.2), layout="constrained")
    for position, (start, title) in enumerate(
        ((0, "From an empty cluster"), (_CLOSE_UP_FROM, "Near full")), 1
    ):
        axes = picture.add_subplot(1, 2, position)
        load = np.linspace(start, experiment.OVERLOAD, 521)
        axes.plot(load, np.minimum(load, 100), ":", color="grey", label="no waste")
        for strategy, runs in outcomes.items():
            curves = [run.allocated[run.load.searchsorted(load, "right") - 1] for run in runs]
            axes.plot(load, np.mean(curves, axis=0), label=strategy)
        axes.set(title=title, xlabel="GPU asked for (% of capacity)", ylabel="GPU allocated (% of capacity)")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    picture.savefig(path, dpi=130)
