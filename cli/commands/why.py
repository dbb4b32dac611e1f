"""`gpuslice why`"""

import pathlib

import click

from cli import options
from cli.cluster import completion, connect


@click.command("why")
@click.argument("pod", shell_complete=completion.pods)
@click.option("--namespace", "-n", metavar="NS", help="Without it: the context's namespace.")
@click.option("--output", "-o", type=click.Choice(["json", "yaml"]))
@connect.cluster_options
def command(
    pod: str,
    namespace: str | None,
    output: str | None,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    gpuslice_namespace: str,
) -> None:
    """Say why a pod waits and what would let it run, or where it runs."""
    import msgspec

    from cli.diagnose import answers, facts, printer
    from gpuslice.k8s import kube

    name = options.pod_name(pod)
    api = kube.connect(kubeconfig, context)
    found = answers.answer(
        facts.gather(api, connect.namespace(namespace, kubeconfig, context), name, gpuslice_namespace)
    )
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(found)))
    elif output == "yaml":
        click.echo(msgspec.yaml.encode(found), nl=False)
    else:
        click.echo("\n".join(printer.lines(found)))
