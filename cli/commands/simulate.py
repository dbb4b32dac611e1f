"""`gpuslice simulate`"""

import pathlib
import re
import typing
from collections.abc import Iterator

import click

from cli import options
from gpuslice.api import records
from gpuslice.text import spelling

STRATEGIES: tuple[records.Strategy, ...] = typing.get_args(records.Strategy)
_MOST_SEEDS = 1000
_FILE = click.Path(dir_okay=False, path_type=pathlib.Path)
_FOR_TRACES = ("nodes", "pods", "strategies", "seeds", "plot")
_FOR_CLUSTERS = ("policy", "kubeconfig", "context", "namespace")


def _words(texts: tuple[str, ...]) -> Iterator[str]:
    return (word.strip() for text in texts for word in text.split(","))


def _to_strategies(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    words = list(dict.fromkeys(word.lower() for word in _words(texts)))
    for word in words:
        if word not in STRATEGIES:
            raise click.BadParameter(
                f"{spelling.quote(word)} is not known; {spelling.advice(word, STRATEGIES)}"
            )
    return words


def _to_seeds(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    seeds: list[int] = []
    for word in _words(texts):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(span) <= _MOST_SEEDS:
            raise click.BadParameter(
                f"{spelling.quote(word)} is not a seed; write a whole number such as 7, "
                f"or a range of at most {_MOST_SEEDS} such as 1-5"
            )
        seeds += span
    return list(dict.fromkeys(seeds))


def seed_option(*, default: str) -> options.Decorator:
    return click.option(
        "--seed",
        "seeds",
        multiple=True,
        default=[default],
        metavar="N",
        callback=_to_seeds,
        help="Decides the order of arrival. Several, as 1,2 or 1-5, give their mean.",
    )


@click.command("simulate")
@click.option("--nodes", type=_FILE, metavar="CSV", help="Columns: sn, cpu_milli, memory_mib, gpu, model.")
@click.option(
    "--pods",
    type=_FILE,
    metavar="CSV",
    help="Columns: cpu_milli, memory_mib, num_gpu, gpu_milli, and optionally gpu_spec.",
)
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    default=["least-waste"],
    metavar="S",
    callback=_to_strategies,
    help=f"One of {', '.join(STRATEGIES)}. Repeat it, or use commas, to compare.",
)
@seed_option(default="1")
@click.option("--plot", type=_FILE, help="Draw allocation against load, as .png, .svg or .pdf.")
@click.option("--from-cluster", is_flag=True, help="Try --policy on the pods of a cluster. Changes nothing.")
@click.option(
    "--policy", type=_FILE, help="Policies that replace those of the same kind and name, or are new."
)
@options.kubeconfig
@click.option("--context", metavar="NAME", help="The kubeconfig's context to use.")
@options.namespace
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text")
def command(
    nodes: pathlib.Path | None,
    pods: pathlib.Path | None,
    strategies: list[records.Strategy],
    seeds: list[int],
    plot: pathlib.Path | None,
    from_cluster: bool,
    policy: pathlib.Path | None,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    namespace: str,
    output: str,
) -> None:
    """Replay a trace through the extender's code, or try a policy edit on today's pods.

    \b
      gpuslice simulate --nodes nodes.csv --pods pods.csv --strategy least-waste,binpack
      gpuslice simulate --from-cluster --policy edit.yaml
    """
    if from_cluster:
        _refuse(_FOR_TRACES, "is for traces; leave it out with --from-cluster")
        if not policy:
            raise click.UsageError("--from-cluster needs --policy FILE, the edit to try")
        from cli.simulation import previews

        previews.show(policy, kubeconfig, context, namespace, as_json=output == "json")
    else:
        _refuse(_FOR_CLUSTERS, "needs --from-cluster")
        if not nodes or not pods:
            raise click.UsageError("give --nodes CSV and --pods CSV, or --from-cluster --policy FILE")
        from cli.simulation import comparisons

        comparisons.show(nodes, pods, strategies, seeds, plot, as_json=output == "json")


def _refuse(unused: tuple[str, ...], problem: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in unused and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {problem}")
