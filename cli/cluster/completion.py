"""Names from the cluster, as `shell_complete` callbacks. Where it cannot be asked, there are none."""

import click

from cli.cluster import connect
from gpuslice.api import names


def pods(ctx: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from gpuslice.k8s import kube

    given = ctx.params
    namespace = connect.namespace(given.get("namespace"), given.get("kubeconfig"), given.get("context"))
    return _names(ctx, kube.namespaced(namespace, "pods"), start)


def nodes(ctx: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    return _names(ctx, "/api/v1/nodes", start, annotation=names.INVENTORY)


def namespaces(ctx: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    return _names(ctx, "/api/v1/namespaces", start)


namespace_option = click.option(
    "--namespace", "-n", metavar="NS", shell_complete=namespaces, help="Without it: the context's."
)


def _names(ctx: click.Context, path: str, start: str, annotation: str = "") -> list[str]:
    from gpuslice.api import objects
    from gpuslice.k8s import informer, kube

    try:
        api = kube.connect(ctx.params.get("kubeconfig"), ctx.params.get("context"))
        found = [item.metadata for item in informer.list_all(api, path, objects.Object)]
    except kube.ApiError:
        return []
    return sorted(
        metadata.name
        for metadata in found
        if metadata.name.startswith(start) and (not annotation or annotation in metadata.annotations)
    )
