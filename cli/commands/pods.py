"""`gpuslice pods`"""

import functools
from typing import Any

import click

from cli import options
from cli.cluster import completion
from cli.get import flags


@click.command("pods")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completion.pods)
@click.option("--node", default="", metavar="NAME", shell_complete=completion.nodes, help="Only this node's.")
@click.option(
    "--card", default="", metavar="N|UUID", help="Only those on this card. An index is on every node."
)
@flags.options
def command(names: tuple[str, ...], node: str = "", card: str = "", **asked: Any) -> None:
    """Show each pod's shares, or why it is waiting."""
    from cli.get import filters, run

    choose = functools.partial(filters.pods, node=node, card=card.strip())
    run.pods(choose, tuple(map(options.pod_name, names)), flags.Asked(**asked))
