"""`gpuslice top`"""

import functools
from typing import Any

import click

from cli import options
from cli.cluster import completion
from cli.get import flags

_NODES, _PODS = ("nodes", "node", "no"), ("pods", "pod", "po")


def _kinds(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    return [kind for kind in (_NODES[0], _PODS[0]) if kind.startswith(start)]


def _names(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    complete = completion.nodes if context.params.get("kind") in _NODES else completion.pods
    return complete(context, parameter, start)


@click.command("top")
@click.argument("kind", default="pods", metavar="[pods|nodes]", shell_complete=_kinds)
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=_names)
@options.duration(
    "--idle", "idle", default=None, help="Only the shares that have been idle this long, such as 2h."
)
@flags.options
def command(kind: str, names: tuple[str, ...], idle: int | None = None, **asked: Any) -> None:
    """Show use against grant, the heaviest first.

    OVER marks a container that uses more memory than its share, and STRAY one that uses a card that it was
    not given.
    """
    if kind not in (*_NODES, *_PODS):
        raise click.UsageError(f"{kind!r} is neither pods nor nodes; for a pod, write `top pod NAME`")
    if idle and kind in _NODES:
        raise click.UsageError("--idle lists shares, not nodes; write `top --idle 2h -A`")
    from cli.get import filters, run

    if kind in _NODES:
        run.nodes(filters.top_nodes, names, flags.Asked(**asked))
    elif idle:
        run.pods(functools.partial(filters.idle_shares, seconds=idle), names, flags.Asked(**asked))
    else:
        run.pods(filters.top_pods, names, flags.Asked(**asked))
