"""The time until 40 pods, created at once, all run on one real kubelet: with a GPU share each, and plain."""

import json
import statistics
import time

import click

from bench.support import processes, scale
from deploy.local import cluster
from deploy.local.artifacts import images
from gpuslice.api import names

_SETTLE_SECONDS = 3  # for the kubelet to clear up after the last round


def _seconds(local: cluster.Cluster, count: int, limits: dict[str, str]) -> float:
    spec = {"containers": [{"name": "main", "image": images.NAME, "resources": {"limits": limits}}]}
    spec["tolerations"] = [{"operator": "Exists", "effect": "NoSchedule"}]  # some kinds of node are tainted
    before, began = processes.cpu_seconds(local), time.monotonic()
    scale.for_each(
        lambda n: local.api.create(scale.PODS, {"metadata": {"name": f"p{n}"}, "spec": spec}), range(count)
    )
    running = set()
    query = {"watch": "true", "fieldSelector": "status.phase=Running"}
    for line in local.api.lines(scale.PODS, query, silence_seconds=120):
        running.add(json.loads(line)["object"]["metadata"]["name"])
        if len(running) == count:
            break
    else:
        raise click.ClickException("the watch ended before every pod ran")
    seconds = time.monotonic() - began
    used = processes.cpu_ms_each(local, before, count)
    click.echo(f"{seconds:.1f} s; ms of CPU for each pod: {used}", err=True)
    local.api.delete(scale.PODS)
    while local.api.get(scale.PODS)["items"]:
        time.sleep(0.5)
    time.sleep(_SETTLE_SECONDS)
    return seconds


@click.command(help=__doc__)
@click.option("--pods", type=click.IntRange(min=1, max=128), default=40)
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def command(pods: int, rounds: int) -> None:
    variants = {"ours": {names.MEMORY: "512Mi"}, "baseline": {}}
    times: dict[str, list[float]] = {name: [] for name in variants}
    with cluster.running(cluster.Options(kubelet="real")) as local:
        _seconds(local, 2, variants["ours"])  # the first containers also unpack the image
        for _ in range(rounds):
            for name, limits in variants.items():
                times[name].append(round(_seconds(local, pods, limits), 2))
    ratio = statistics.median(times["ours"]) / statistics.median(times["baseline"])
    click.echo(json.dumps({"benchmark": "start", "pods": pods, "seconds": times, "ratio": round(ratio, 2)}))
