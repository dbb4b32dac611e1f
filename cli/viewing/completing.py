"""Names from the cluster, as `shell_complete` callbacks. Where it cannot be asked, there are none."""

import urllib.parse

import click

from cli.viewing import connecting
from gpuslice import names


def pods(ctx: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    given = ctx.params
    namespace = connecting.namespace(given.get("namespace"), given.get("kubeconfig"), given.get("context"))
    path = f"/api/v1/namespaces/{urllib.parse.quote(namespace, safe='')}/pods"
    return _names(ctx, path, start)


def nodes(ctx: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    return _names(ctx, "/api/v1/nodes", start, annotation=names.INVENTORY)


def namespaces(ctx: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    return _names(ctx, "/api/v1/namespaces", start)


def _names(ctx: click.Context, path: str, start: str, annotation: str = "") -> list[str]:
    from gpuslice import kube, objects, watching

    try:
        api = kube.connect(ctx.params.get("kubeconfig"), ctx.params.get("context"))
        found = [each.metadata for each in watching.list_all(api, path, objects.Object)]
    except kube.ApiError:
        return []
    return sorted(
        each.name
        for each in found
        if each.name.startswith(start) and (not annotation or annotation in each.annotations)
    )
