"""`python -m deploy.local.standin`: one stand-in node, until SIGTERM."""

import pathlib
import signal
import threading

import click

from agent.node import kubelet, rpc
from deploy.local.standin import lifecycle
from gpuslice.k8s import kube
from gpuslice.server import logs


@click.command()
@click.option("--node", required=True, help="Name of the Node to register.")
@click.option(
    "--kubelet-dir", required=True, type=click.Path(path_type=pathlib.Path), help="Holds the sockets."
)
@click.option("--kubeconfig", type=click.Path(path_type=pathlib.Path))
def main(node: str, kubelet_dir: pathlib.Path, kubeconfig: pathlib.Path | None) -> None:
    """Play the kubelet of one node."""
    logs.configure("standin")
    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    try:
        lifecycle.run(kube.connect(kubeconfig), node, kubelet.Paths(kubelet_dir.absolute()), stopped)
    except (kube.ApiError, kubelet.KubeletError, rpc.RpcError, OSError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
