"""`gpuslice queues`"""

import pathlib
import sys

import click

from cli.cluster import connect


@click.command("queues")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--output", "-o", type=click.Choice(["wide", "json", "yaml"]), help="Without it: a table.")
@click.option("--no-headers", is_flag=True, help="Leave out the header.")
@connect.cluster_options
def command(
    names: tuple[str, ...],
    output: str | None,
    no_headers: bool,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    gpuslice_namespace: str,
) -> None:
    """Show each queue's guarantee, and what it uses, borrows and waits for."""
    from cli.get import queue_table, writer
    from cli.printers import text
    from gpuslice.k8s import kube

    choice = queue_table.choose(
        queue_table.read(kube.connect(kubeconfig, context), gpuslice_namespace), names
    )
    empty = "No Queue is in the policies, so all namespaces share the cards by priority and age."
    writer.Printer(output, headers=not no_headers, namespaces=False, watch=False, empty=empty).show(
        choice, ()
    )
    for name in choice.absent:
        click.echo(f'Error (NotFound): no queue "{text.plain(name)}"', err=True)
    if choice.absent:
        sys.exit(1)
