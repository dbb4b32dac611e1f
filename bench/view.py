"""The wall time of `gpuslice nodes` on a large cluster in a real API server, and of `gpuslice --help`."""

import collections
import contextlib
import datetime
import json
import os
import pathlib
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import click

from bench.support import scale, tenants
from deploy.local import cluster
from gpuslice.api import names, records, usage_reports

_GPUSLICE = pathlib.Path(sys.executable).with_name("gpuslice")


@contextlib.contextmanager
def large_cluster(nodes: int = 1000, pods: int = 10_000) -> Iterator[cluster.Cluster]:
    """Each node has a usage report, which is fresh for `STALE_SECONDS` from the start of the block."""
    with cluster.running(cluster.Options(node=False)) as local:
        for component in ("webhook", "extender", "scheduler", "default-scheduler", "controller-manager"):
            local.kill(component)
        local.api.delete(names.WEBHOOK_CONFIGURATIONS[0])  # the pods are made as they would be once bound
        scale.for_each(lambda number: local.api.create("/api/v1/nodes", scale.node(number)), range(nodes))
        uses = collections.defaultdict[str, list[usage_reports.Use]](list)

        def create(pod: scale.Manifest) -> None:
            uid = local.api.create(scale.PODS, pod)["metadata"]["uid"]
            uses[pod["spec"]["nodeName"]].extend(_uses(pod, uid))

        def report(number: int) -> None:
            local.api.create(
                usage_reports.leases(names.NAMESPACE), _lease(number, uses[scale.node_name(number)])
            )

        scale.for_each(create, tenants.bound(random.Random(2), nodes, pods))
        scale.for_each(report, range(nodes))
        yield local


def _uses(pod: scale.Manifest, uid: str) -> list[usage_reports.Use]:
    key = f"default/{pod['metadata']['name']}"
    placement = records.decode(records.Placement, pod["metadata"]["annotations"][names.PLACEMENT])
    return [
        usage_reports.Use(
            share.uuid,
            key,
            uid,
            container,
            share.memory_mib,
            share.core,
            share.memory_mib * 2 // 3,
            share.core // 2,
        )
        for container, shares in placement.containers.items()
        for share in shares
    ]


def _lease(number: int, uses: Sequence[usage_reports.Use]) -> scale.Manifest:
    usage = usage_reports.Usage(tuple(card.uuid for card in scale.cards(number)), tuple(uses))
    metadata = {
        "name": scale.node_name(number),
        "labels": {names.USAGE: "true"},
        "annotations": {names.USAGE: usage_reports.encode(usage)},
    }
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {"metadata": metadata, "spec": {"renewTime": now}}


def _timed(runs: int, *arguments: str) -> tuple[list[float], str]:
    seconds = []
    for _ in range(runs):
        began = time.monotonic()
        printed = subprocess.run([_GPUSLICE, *arguments], stdout=subprocess.PIPE, check=True).stdout
        seconds.append(round(time.monotonic() - began, 3))
    return seconds, printed.decode()


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=10), default=1000)
@click.option("--pods", type=click.IntRange(min=1), default=10_000)
@click.option("--runs", type=click.IntRange(min=1), default=5)
def command(nodes: int, pods: int, runs: int) -> None:
    helps, _ = _timed(runs, "--help")
    with large_cluster(nodes, pods) as local:
        views, printed = _timed(runs, "nodes", "--kubeconfig", str(local.kubeconfig))
        load = os.getloadavg()[0]
    if printed.count("default/tenant-") != pods or "?" in printed:
        raise click.ClickException("`gpuslice nodes` did not show every pod and every card's use")
    click.echo(f"nodes: {views}\n--help: {helps}", err=True)
    result = {
        "benchmark": "view",
        "nodes": nodes,
        "pods": pods,
        "nodesSeconds": statistics.median(views),
        "slowestNodesSeconds": max(views),
        "helpSeconds": statistics.median(helps),
        "load": round(load, 1),
    }
    click.echo(json.dumps(result))
