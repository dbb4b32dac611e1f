"""`gpuslice webhook`"""

import pathlib

import click

from cli import options
from gpuslice import addresses


@click.command("webhook")
@options.address("--listen", default=":8443", help="Where to serve the API server, over TLS.")
@click.option(
    "--tls-dir",
    type=click.Path(file_okay=False, path_type=pathlib.Path),
    default="/etc/gpuslice/tls",
    help="Holds tls.crt and tls.key. Renewals need no restart.",
)
@options.health_listen(default=":8080")
@options.kubeconfig
@options.namespace
def command(
    listen: addresses.Address,
    tls_dir: pathlib.Path,
    health_listen: addresses.Address,
    kubeconfig: pathlib.Path | None,
    namespace: str,
) -> None:
    """Serve the admission webhook, which turns requests into intents."""
    from gpuslice import kube, logs
    from webhook import server

    logs.configure("webhook")
    api = kube.connect(kubeconfig)
    server.run(listen=listen, health_listen=health_listen, tls_dir=tls_dir, api=api, namespace=namespace)
