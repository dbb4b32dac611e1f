"""`gpuslice webhook`"""

import pathlib
from typing import Any

import click

from cli import options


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
@click.option("--block-scale-down", is_flag=True, help="Tell autoscalers not to evict GPU pods.")
@click.option(
    "--migration", is_flag=True, help="Leave other tools' pods alone, except in namespaces labelled as moved."
)
@options.health_listen(default=":8080")
@options.claims
@options.kubeconfig
@options.namespace
def command(**given: Any) -> None:
    """Serve the admission webhook, which turns requests into intents."""
    from webhook import public

    public.serve(**given)
