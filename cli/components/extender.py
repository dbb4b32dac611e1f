"""`gpuslice extender`."""

import os
import pathlib
from wsgiref.types import WSGIApplication

import click

from cli import options
from gpuslice.server import addresses


@click.command()
@options.address(
    "--listen", default="127.0.0.1:8900", help="Where to serve the scheduler. Keep it on loopback."
)
@options.health_listen(default=":8081")
@click.option("--pod", metavar="NAME", help="Its own pod. With several replicas, it marks this to catch up.")
@options.kubeconfig
@options.namespace
def command(
    listen: addresses.Address,
    health_listen: addresses.Address,
    kubeconfig: pathlib.Path | None,
    namespace: str,
    pod: str | None,
) -> None:
    """Choose nodes and cards for kube-scheduler."""
    # Its arrays are too small to gain from threads, which would spin against the container's CPU limit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from extender.serve import main, routes
    from gpuslice.k8s import kube
    from gpuslice.server import healthz, logs, wsgi

    logs.configure("extender")
    wsgi.check_free(listen, health_listen)
    api = kube.connect(kubeconfig)

    def build() -> WSGIApplication:
        extender = main.Service(api, namespace, pod)
        healthz.serve(
            health_listen, extender.not_ready, {"/ledger": extender.ledger_page}, extender.metrics_page
        )
        return routes.create_app(extender)

    wsgi.serve(build, listen)
