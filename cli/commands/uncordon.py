"""`gpuslice uncordon`"""

import functools
import pathlib

import click

from cli.maintenance import cordons
from cli.printers import text
from gpuslice.k8s import kube


@click.command("uncordon")
@cordons.arguments
def command(
    node: str,
    cards: tuple[str, ...],
    dry_run: bool,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    gpuslice_namespace: str,
) -> None:
    """Open a cordoned card to new pods again.

    A card that has left the cluster is named by its UUID.
    """
    api = kube.connect(kubeconfig, context)
    lift = functools.partial(cordons.uncordon, api, gpuslice_namespace, dry_run=dry_run)
    for card in cards:
        uuid, lifted = card, not card.strip().isdecimal() and lift(card)
        if not lifted:
            known = cordons.cards_of(api, node)
            uuid = cordons.uuid_of(card, known, node)
            parents = [its.mig.parent for its in known if its.mig and its.uuid == uuid]
            uuid, lifted = next(((name, True) for name in (uuid, *parents) if lift(name)), (uuid, False))
        state = f"uncordoned{' (dry run)' * dry_run}" if lifted else "is not cordoned"
        click.echo(text.plain(f"card {uuid} {state}"))
