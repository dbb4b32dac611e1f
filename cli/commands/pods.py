"""`gpuslice pods`"""

from typing import Any

import click

from cli import options
from cli.cluster import completion
from cli.get import flags


@click.command("pods")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completion.pods)
@flags.options
def command(names: tuple[str, ...], **asked: Any) -> None:
    """Show each pod's shares, or why it is waiting."""
    from cli.get import filters, run

    run.pods(filters.pods, tuple(map(options.pod_name, names)), flags.Asked(**asked))
