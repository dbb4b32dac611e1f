"""Reads a cluster, only with GET, and prints what a policy edit would do to its pods."""

import json
import pathlib
from typing import Any

import click
import msgspec

from cli.simulation import edits
from gpuslice.api import attachments, names, objects
from gpuslice.k8s import informer, kube
from gpuslice.text import yaml_reader
from policies.api import schema
from policies.cache import last_good, store
from policies.codec import loader

_WORDING: dict[edits.Kind, str] = {
    "policy": "Would change policy",
    "queue": "Would change queue",
    "borrows": "Could be evicted when another queue takes back its guarantee",
    "refused": "Would be refused if created again",
    "waits": "Would wait if created again",
    "moves": "Would go to other cards if created again",
    "scheduler": "Would go to another scheduler if created again",
    "runs": "Waiting now, and would run",
}


class _Metadata(objects.Metadata):
    creation_timestamp: str = ""


class _Pod(objects.Object):
    """With all of the spec, which admission patches."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: dict[str, Any] = msgspec.field(default_factory=dict)
    status: objects.PodStatus = msgspec.field(default_factory=objects.PodStatus)


def show(
    file: pathlib.Path, kubeconfig: pathlib.Path | None, context: str | None, namespace: str, *, as_json: bool
) -> None:
    edit = _edit(file)
    snapshot = read(kube.connect(kubeconfig, context), namespace)
    effects = edits.effects(snapshot, edit)
    if as_json:
        click.echo(
            json.dumps({"pods": len(snapshot.pods), "effects": msgspec.to_builtins(effects)}, indent=2)
        )
        return
    for kind, heading in _WORDING.items():
        if lines := [f"  {effect.pod}: {effect.detail}" for effect in effects if effect.effect == kind]:
            click.echo("\n".join([f"{heading} ({len(lines)}):", *lines]))
    affected = len({effect.pod for effect in effects})
    click.echo(f"The edit affects {affected} of {len(snapshot.pods)} pods. Nothing was changed.")


def read(api: kube.Client, namespace: str) -> edits.Snapshot:
    spaces = informer.list_all(api, "/api/v1/namespaces", objects.Object)
    labels = {space.metadata.name: space.metadata.labels for space in spaces}
    if namespace not in labels:
        raise click.ClickException(
            f"there is no namespace {namespace!r}; name gpuslice's own with --namespace"
        )
    nodes = list(informer.list_all(api, "/api/v1/nodes", objects.Node))
    pods = {
        pod.key: msgspec.to_builtins(pod)
        for query in (objects.UNFINISHED, attachments.HOLDERS)  # a finished one may still hold its card
        for pod in informer.list_all(api, "/api/v1/pods", _Pod, query)
    }
    return edits.Snapshot(_in_force(api, namespace), labels, nodes, list(pods.values()))


def _in_force(api: kube.Client, namespace: str) -> tuple[schema.Policy, ...]:
    """As the servers have them: a bad ConfigMap counts with its last good policies."""
    stored = store.Store(lambda _, problem: click.echo(f"Warning: {problem}", err=True))
    stored.restore(last_good.Archive(api, namespace).load())
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    for config_map in informer.list_all(api, path, store.ConfigMap, {"labelSelector": names.POLICY}):
        stored.put(config_map)
    stored.finish_restoring()
    return stored.current.all


def _edit(file: pathlib.Path) -> list[schema.Policy]:
    try:
        with file.open("rb") as stream:
            content = stream.read(yaml_reader.MAX_BYTES + 1)
    except OSError as error:
        raise click.ClickException(f"cannot read {file}: {error.strerror}; give a YAML file") from error
    found, _ = loader.read(content, str(file))
    if not found:
        raise yaml_reader.DocumentError(str(file), None, "it holds no policy; add the ones to try")
    for index in loader.card_indexes(found):
        click.echo(f"Warning: {index}", err=True)
    return loader.unique(found)
