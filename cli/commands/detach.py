"""`gpuslice detach`"""

import pathlib

import click

from cli import options
from cli.cluster import completion, connect


@click.command("detach")
@click.argument("pod", shell_complete=completion.pods)
@click.option("--container", "-c", metavar="NAME", help="Without it: every container.")
@click.option("--force", is_flag=True, help="Kill the processes that use the cards.")
@options.duration("--timeout", "timeout", default="1m", help="How long to wait for the shares to be free.")
@completion.namespace_option
@options.kubeconfig
@options.context
def command(
    pod: str,
    container: str | None,
    force: bool,
    timeout: int,
    namespace: str | None,
    kubeconfig: pathlib.Path | None,
    context: str | None,
) -> None:
    """Take back the shares that were attached to a pod.

    It refuses while a process uses one of the cards, and names it.
    """
    from cli.hotplug import detach
    from gpuslice.api import objects
    from gpuslice.k8s import kube

    api, namespace = kube.connect(kubeconfig, context), connect.namespace(namespace, kubeconfig, context)
    target = api.read(kube.pod_path(objects.Metadata(options.pod_name(pod), namespace)), objects.Object)
    click.echo("\n".join(detach.detach(api, target.metadata, container, force=force, seconds=timeout)))
