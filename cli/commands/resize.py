"""`gpuslice resize`"""

import pathlib

import click

from cli import options
from cli.cluster import completion, connect
from cli.printers import text


@click.command("resize")
@click.argument("pod", shell_complete=completion.pods)
@click.option(
    "--memory", required=True, metavar="SIZE", help="The new size, such as 16Gi, over all its cards."
)
@click.option("--container", "-c", metavar="NAME", help="Needed where several containers have a share.")
@options.duration("--timeout", "timeout", default="1m", help="How long to wait for the answer.")
@completion.namespace_option
@options.kubeconfig
@options.context
def command(
    pod: str,
    memory: str,
    container: str | None,
    timeout: int,
    namespace: str | None,
    kubeconfig: pathlib.Path | None,
    context: str | None,
) -> None:
    """Grow or shrink a running container's share of its card.

    It never shrinks below what is in use. A pod that is created again has the size of its manifest.
    """
    from cli.maintenance import resize
    from gpuslice.api import objects
    from gpuslice.k8s import kube

    memory_mib, name = resize.mib_of(memory), options.pod_name(pod)
    api, namespace = kube.connect(kubeconfig, context), connect.namespace(namespace, kubeconfig, context)
    found = api.read(kube.pod_path(objects.Metadata(name, namespace)), objects.Pod)
    click.echo(text.plain(resize.resize(api, found, container, memory_mib, timeout)))
