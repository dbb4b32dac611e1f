"""How fast a scheduler that has just been started binds the pods that wait for it."""

import time

import click

from bench.support import processes
from deploy.local import cluster


def bind_rate(local: cluster.Cluster, pods: int) -> float:
    """In pods a second, from the first Binding to the last. It prints where the CPU went."""
    query = {"watch": "true", "fieldSelector": "spec.nodeName!="}
    moments, before = list[float](), None
    for line in local.api.lines("/api/v1/pods", query, silence_seconds=60):
        moments += [time.monotonic()] if line.startswith(b'{"type":"ADDED"') else []
        before = before or processes.cpu_seconds(local)
        if len(moments) == pods:
            click.echo(f"  ms of CPU for each pod: {processes.cpu_ms_each(local, before, pods)}", err=True)
            return (pods - 1) / (moments[-1] - moments[0])
    raise click.ClickException("the watch ended before every pod was bound")
