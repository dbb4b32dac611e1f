"""`gpuslice cordon`"""

import pathlib

import click

from cli.maintenance import cordons
from cli.printers import text
from gpuslice.k8s import kube


@click.command("cordon")
@cordons.arguments
def command(
    node: str,
    cards: tuple[str, ...],
    dry_run: bool,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    gpuslice_namespace: str,
) -> None:
    """Close a card to new pods. Those that have it keep running."""
    api = kube.connect(kubeconfig, context)
    known = cordons.cards_of(api, node)
    for uuid in [cordons.uuid_of(card, known, node) for card in cards]:
        click.echo(text.plain(cordons.cordon(api, gpuslice_namespace, uuid, dry_run=dry_run)))
