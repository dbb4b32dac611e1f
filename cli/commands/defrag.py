"""`gpuslice defrag`"""

import pathlib
import sys

import click

from cli import options
from cli.cluster import completion, connect
from cli.printers import text


@click.command("defrag")
@click.option(
    "--for",
    "pod",
    metavar="POD",
    shell_complete=completion.pods,
    help="Only for this pod, or its gang. Without it: for all that wait, in their order.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be moved.")
@completion.namespace_option
@connect.cluster_options
def command(
    pod: str | None,
    dry_run: bool,
    namespace: str | None,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    gpuslice_namespace: str,
) -> None:
    """Move the fewest pods to other cards that let a waiting pod run.

    It evicts at once, and only pods whose controller will replace them, once a new place is held for each.
    """
    from cli.maintenance import defrag
    from gpuslice.api import defrag_requests, objects
    from gpuslice.k8s import kube

    api, uid = kube.connect(kubeconfig, context), ""
    if pod is not None:
        named = objects.Metadata(options.pod_name(pod), connect.namespace(namespace, kubeconfig, context))
        uid = api.read(kube.pod_path(named), objects.Object).metadata.uid
    elif namespace:
        raise click.UsageError("-n only says where the pod of --for is; name a pod, or leave -n out")
    outcomes = defrag.ask(api, gpuslice_namespace, defrag_requests.Request(uid, dry_run))
    if not outcomes and pod:
        raise click.ClickException(
            f"pod {pod} does not wait for room; `gpuslice why {pod}` says where it stands"
        )
    for outcome in outcomes:
        click.echo("\n".join(map(text.plain, defrag.lines(outcome, dry_run=dry_run))))
    if not outcomes:
        click.echo("No pod waits for room, so nothing is moved.")
    elif pod and outcomes[0].problem:
        sys.exit(1)
