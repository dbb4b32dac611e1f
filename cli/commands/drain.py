"""`gpuslice drain`"""

import pathlib

import click

from cli import options
from cli.maintenance import cordons, drain
from cli.printers import text
from gpuslice.k8s import kube


@click.command("drain")
@cordons.arguments
@click.option("--force", is_flag=True, help="Also evict pods that no controller will replace.")
@options.duration("--timeout", "timeout", default="5m", help="How long to wait for the card to be empty.")
def command(
    node: str,
    cards: tuple[str, ...],
    dry_run: bool,
    force: bool,
    timeout: int,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    gpuslice_namespace: str,
) -> None:
    """Cordon a card, evict its pods, and wait until they have gone.

    Disruption budgets hold. An attached share is detached, and its pod keeps running.
    """
    api, node = kube.connect(kubeconfig, context), node.removeprefix("node/")
    known = cordons.cards_of(api, node)
    uuids = [cordons.uuid_of(card, known, node) for card in cards]
    chosen = [card for card in known if not set(uuids).isdisjoint(card.uuids)]
    for uuid in uuids:
        click.echo(text.plain(cordons.cordon(api, gpuslice_namespace, uuid, dry_run=dry_run)))
    pods = drain.pods_on(api, node, chosen)
    if not force:
        drain.check_replaced(pods)
    for line in (
        drain.dry_run(api, pods) if dry_run else drain.drain(api, node, chosen, force=force, seconds=timeout)
    ):
        click.echo(text.plain(line))
    for uuid in () if dry_run else uuids:
        click.echo(text.plain(f"card {uuid} drained"))
