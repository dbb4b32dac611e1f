"""`gpuslice pods`"""

from typing import Any

import click

from cli import options
from cli.viewing import asking, completing


@click.command("pods")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completing.pods)
@asking.options
def command(names: tuple[str, ...], **asked: Any) -> None:
    """Show each pod's shares, or why it is waiting."""
    from cli.viewing import choosing, showing

    showing.pods(choosing.pods, tuple(map(options.pod_name, names)), asking.Asked(**asked))
