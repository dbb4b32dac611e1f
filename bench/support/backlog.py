"""How fast a scheduler that has just been started binds the pods that wait for it."""

import time

import click

from bench.support import scale
from deploy.local import cluster


def bind_rate(local: cluster.Cluster, pods: int) -> float:
    """In pods a second, from the first Binding to the last."""
    query = {"watch": "true", "fieldSelector": "spec.nodeName!="}
    moments = []
    for line in local.api.lines(scale.PODS, query, silence_seconds=60):
        moments += [time.monotonic()] if line.startswith(b'{"type":"ADDED"') else []
        if len(moments) == pods:
            return (pods - 1) / (moments[-1] - moments[0])
    raise click.ClickException("the watch ended before every pod was bound")
