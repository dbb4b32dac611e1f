"""`gpuslice attach`"""

import pathlib

import click

from cli import options
from cli.cluster import completion, connect
from cli.printers import text
from gpuslice.api import names


@click.command("attach")
@click.argument("pod", shell_complete=completion.pods)
@click.option("--container", "-c", metavar="NAME", help="Without it: the one that `kubectl exec` takes.")
@click.option("--memory", metavar="SIZE", help="This much of one card's memory, such as 4Gi.")
@click.option("--percent", metavar="N", help="This part of a card's memory and compute.")
@click.option("--cards", metavar="N", help="Whole cards or, with an amount, how many to split it over.")
@click.option("--model", metavar="M", help="Only cards of this model, or of these: A10,L4.")
@options.duration("--for", "seconds", default=None, help="Detach after this long, such as 2h.")
@options.duration("--timeout", "timeout", default="1m", help="How long to wait for the card.")
@completion.namespace_option
@options.kubeconfig
@options.context
def command(
    pod: str,
    container: str | None,
    model: str | None,
    seconds: int | None,
    timeout: int,
    namespace: str | None,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    **amounts: str | None,
) -> None:
    """Give a running container a share of a card on its node.

    It returns once the card is usable. A second attach adds to the first.
    """
    from cli.hotplug import attach, attach_pods
    from gpuslice.api import objects
    from gpuslice.k8s import kube

    given = {name: amount for name, amount in amounts.items() if amount is not None}
    if not given or {"memory", "percent"} <= given.keys():
        raise click.UsageError("say how much, with one of --memory 4Gi, --percent 50 and --cards 1")
    for name, amount in given.items():
        if not amount.strip("0.% ") or set(amount) & set(",="):
            raise click.BadParameter(f"{amount!r} is not one amount above 0", param_hint=f"--{name}")
    chosen = {
        names.REQUEST: ",".join(f"{name}={amount}" for name, amount in given.items()),
        names.ATTACH_CONTAINER: container,
        names.MODELS: model,
    }
    api, namespace = kube.connect(kubeconfig, context), connect.namespace(namespace, kubeconfig, context)
    target = api.get(kube.pod_path(objects.Metadata(options.pod_name(pod), namespace)))
    manifest = attach_pods.manifest(target, {key: value for key, value in chosen.items() if value}, seconds)
    for line in attach.attach(api, namespace, manifest, target["spec"].get("nodeName", ""), timeout):
        click.echo(text.plain(line))
