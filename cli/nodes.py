"""`gpuslice nodes`"""

from typing import Any

import click

from cli.viewing import asking, completing


@click.command("nodes")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completing.nodes)
@asking.options
def command(names: tuple[str, ...], **asked: Any) -> None:
    """Show each card, how full it is, and who holds it.

    -l selects nodes. The holders are of every namespace; -n says whose to show to a user who may not list
    them all.
    """
    from cli.viewing import choosing, showing

    showing.nodes(choosing.nodes, names, asking.Asked(**asked))
