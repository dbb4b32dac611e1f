"""Closes a card to new pods, with a policy ConfigMap of its own, so that the cordon follows the card."""

import re
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

import click

from cli.cluster import completion, connect
from gpuslice.api import names, objects, records, selection
from gpuslice.k8s import kube
from gpuslice.text import spelling
from policies.api import policy_set, schema


def arguments(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `node` and `cards`, and the options of the cluster."""
    for option in (
        connect.cluster_options,
        click.option("--dry-run", is_flag=True, help="Only say what would be done."),
        click.option(
            "--card",
            "cards",
            multiple=True,
            required=True,
            metavar="N|UUID",
            help="As `gpuslice nodes -o wide` shows it. Repeat it for more cards.",
        ),
        click.argument("node", shell_complete=completion.nodes),
    ):
        command = option(command)
    return command


def cards_of(api: kube.Client, node: str) -> Sequence[records.Card]:
    found = api.read(
        f"/api/v1/nodes/{urllib.parse.quote(node.removeprefix('node/'), safe='')}", objects.Object
    )
    if not (inventory := found.record(records.Inventory)):
        raise click.ClickException(f"no gpuslice agent has published cards on {node}; run `gpuslice nodes`")
    return inventory.cards


def uuid_of(named: str, cards: Sequence[records.Card], node: str) -> str:
    """`named` is an index, a UUID, or the UUID of a card that is split into MIG instances."""
    by_name = {selection.uuid_key(uuid): uuid for card in cards for uuid in card.uuids}
    by_name |= {str(index): card.uuid for index, card in enumerate(cards)}
    if not (found := by_name.get(selection.uuid_key(named.strip()))):
        listed = ", ".join(f"{index} ({card.uuid})" for index, card in enumerate(cards)) or "none"
        raise click.BadParameter(
            f"{node} has no card {spelling.quote(named)}; it has {listed}", param_hint="--card"
        )
    return found


def cordon(api: kube.Client, namespace: str, uuid: str, *, dry_run: bool) -> str:
    """Returns a line to print."""
    policy = policy_set.cordon(uuid)
    text = f"apiVersion: {schema.API_VERSION}\nkind: CardPolicy\nname: {policy.name}\nwithdraw: [{uuid}]\n"
    body = {
        "metadata": {"name": _name(uuid), "labels": {names.POLICY: "true"}},
        "data": {"cordon.yaml": text},
    }
    with kube.ignoring(409):
        api.create(kube.namespaced(namespace, "configmaps"), body, _query(dry_run))
        return f"card {uuid} cordoned{' (dry run)' * dry_run}"
    return f"card {uuid} already cordoned"


def uncordon(api: kube.Client, namespace: str, uuid: str, *, dry_run: bool) -> bool:
    """False if it had no cordon."""
    with kube.ignoring(404):
        api.delete(kube.namespaced(namespace, f"configmaps/{_name(uuid)}"), _query(dry_run))
        return True
    return False


def _name(uuid: str) -> str:
    return "gpuslice-cordon-" + re.sub(r"[^a-z0-9]+", "-", selection.uuid_key(uuid)).strip("-")


def _query(dry_run: bool) -> kube.Query:
    return {"dryRun": "All"} if dry_run else {}
