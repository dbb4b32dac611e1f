"""The extender's time to be ready, and its memory, with 100,000 pods in a real API server."""

import json
import random
import time

import click

from bench.support import processes, scale, tenants
from deploy.local import cluster
from gpuslice.api import names


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=10), default=5000)
@click.option("--pods", type=click.IntRange(min=1), default=100_000)
def command(nodes: int, pods: int) -> None:
    with cluster.running(cluster.Options(node=False)) as local:
        for component in ("webhook", "extender", "scheduler", "default-scheduler", "controller-manager"):
            local.kill(component)
        local.api.delete(names.WEBHOOK_CONFIGURATIONS[0])  # the pods are made as they would be once bound
        scale.for_each(lambda number: local.api.create("/api/v1/nodes", scale.node(number)), range(nodes))
        scale.for_each(
            lambda pod: local.api.text(scale.PODS, method="POST", body=pod),
            tenants.bound(random.Random(2), nodes, pods),
        )
        began = time.monotonic()
        local.start("extender")
        local.processes.wait("the extender", lambda: local.is_ready("extender"), "extender", seconds=600)
        seconds = time.monotonic() - began
        peak_mib = processes.resident_mib(local, "extender", "VmHWM")
        counted = len(json.loads(local.get("extender", "/ledger"))["claims"])
    result = {"benchmark": "restart", "nodes": nodes, "pods": counted}
    click.echo(json.dumps(result | {"readySeconds": round(seconds, 1), "peakMiB": peak_mib}))
