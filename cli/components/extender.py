"""`gpuslice extender`."""

import os
from typing import Any

import click

from cli import options


@click.command()
@options.address(
    "--listen", default="127.0.0.1:8900", help="Where to serve the scheduler. Keep it on loopback."
)
@options.health_listen(default=":8081")
@click.option("--pod", metavar="NAME", help="Its own pod. With several replicas, it marks this to catch up.")
@click.option(
    "--node-groups", "groups", default="[]", metavar="JSON", help="GPU nodes that an autoscaler can add."
)
@click.option(
    "--placeholder-image", default="gpuslice", metavar="IMAGE", help="For placeholder pods. It never runs."
)
@options.claims
@options.kubeconfig
@options.namespace
def command(**given: Any) -> None:
    """Choose nodes and cards for kube-scheduler."""
    # Its arrays are too small to gain from threads, which would spin against the container's CPU limit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from extender import public

    public.serve(**given)
