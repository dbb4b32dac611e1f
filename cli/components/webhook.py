"""`gpuslice webhook`"""

import pathlib

import click

from cli import options
from gpuslice.server import addresses


@click.command("webhook")
@options.address("--listen", default=":8443", help="Where to serve the API server, over TLS.")
@click.option(
    "--tls-dir",
    type=click.Path(file_okay=False, path_type=pathlib.Path),
    default="/etc/gpuslice/tls",
    help="Holds tls.crt and tls.key. Renewals need no restart.",
)
@click.option(
    "--self-signed", is_flag=True, help="Make and renew the certificates, and write them to --tls-dir."
)
@click.option("--runtime-class", metavar="NAME", help="The RuntimeClass for GPU pods that name none.")
@click.option(
    "--holder-image", metavar="IMAGE", help="Turns attaching on, with this default image for attach pods."
)
@click.option(
    "--holder-arg",
    "holder_arguments",
    multiple=True,
    metavar="ARG",
    help="An argument for that image. Repeatable.",
)
@options.health_listen(default=":8080")
@options.kubeconfig
@options.namespace
def command(
    listen: addresses.Address,
    tls_dir: pathlib.Path,
    self_signed: bool,
    runtime_class: str | None,
    holder_image: str | None,
    holder_arguments: tuple[str, ...],
    health_listen: addresses.Address,
    kubeconfig: pathlib.Path | None,
    namespace: str,
) -> None:
    """Serve the admission webhook, which turns requests into intents."""
    from certs import controller
    from gpuslice.k8s import kube
    from gpuslice.server import logs
    from webhook import public as webhook

    logs.configure("webhook")
    api = kube.connect(kubeconfig)
    if self_signed:
        # With a client of its own, since the server forks and must not inherit open connections.
        controller.Controller(kube.connect(kubeconfig), namespace, tls_dir).wait_for_files()
    webhook.serve(
        listen=listen,
        health_listen=health_listen,
        tls_dir=tls_dir,
        api=api,
        namespace=namespace,
        self_signed=self_signed,
        runtime_class=runtime_class,
        holder_image=holder_image,
        holder_arguments=holder_arguments,
    )
