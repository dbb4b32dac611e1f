"""`gpuslice nodes`"""

from typing import Any

import click

from cli.cluster import completion
from cli.get import flags


@click.command("nodes")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completion.nodes)
@flags.options
def command(names: tuple[str, ...], **asked: Any) -> None:
    """Show each card, how full it is, and who holds it.

    -l selects nodes. Pods of every namespace are shown; -n says whose to show to a user who may not list
    them all.
    """
    from cli.get import filters, run

    run.nodes(filters.nodes, names, flags.Asked(**asked))
