"""From create to bound, for single pods at 5 a second, while 500 wait that cannot fit: ours, and plain."""

import contextlib
import json
import random
import statistics
import threading
import time

import click

from bench.support import processes, scale
from deploy.local import cluster
from gpuslice.api import names
from gpuslice.k8s import kube

_PER_SECOND = 5
# Until the waiting pods have their longest backoff. The stock scheduler does not try its own again.
_WARM_UP_SECONDS = {"ours": 50, "baseline": 5}
_PARTS = {"ours": ("extender", "scheduler"), "baseline": ("default-scheduler",)}


def _pod(rng: random.Random, name: str, *, plain: bool, fits: bool) -> scale.Manifest:
    """Only the extender knows that no card has 100Gi, and kube-scheduler knows that no node has 200 CPUs."""
    pod = scale.mixed_pod(rng, name)
    for container in pod["spec"]["containers"]:
        host = {key: container["resources"]["requests"][key] for key in ("cpu", "memory")}
        if plain:
            container["resources"] = {"requests": host | ({} if fits else {"cpu": "200"})}
        elif not fits:
            container["resources"] = {
                "requests": host,
                "limits": {names.MEMORY: f"{rng.randint(100, 109)}Gi"},
            }
    return pod


def _follow(local: cluster.Cluster, bound: dict[str, float], count: int) -> None:
    query = {"watch": "true", "fieldSelector": "spec.nodeName!="}
    with contextlib.suppress(kube.ApiError):
        for line in local.api.lines(scale.PODS, query, silence_seconds=120):
            now = time.monotonic()
            bound.setdefault(json.loads(line)["object"]["metadata"]["name"], now)
            if len(bound) == count:
                return


def _milliseconds(local: cluster.Cluster, waiting: int, count: int, *, plain: bool) -> list[float]:
    rng = random.Random(1)
    stuck = [_pod(rng, f"w{number}", plain=plain, fits=False) for number in range(waiting)]
    scale.for_each(lambda pod: local.api.create(scale.PODS, pod), stuck)
    while not all(pod["status"].get("conditions") for pod in local.api.get(scale.PODS)["items"]):
        time.sleep(2)
    created, bound = dict[str, float](), dict[str, float]()
    follower = threading.Thread(target=_follow, args=(local, bound, count))
    follower.start()
    began, before = time.monotonic(), processes.cpu_seconds(local)
    for number in range(count):
        time.sleep(max(began + number / _PER_SECOND - time.monotonic(), 0))
        pod = _pod(rng, f"p{number}", plain=plain, fits=True)
        created[f"p{number}"] = time.monotonic()
        local.api.create(scale.PODS, pod)
    follower.join()
    if len(bound) < count:
        raise click.ClickException("the watch ended before every pod was bound")
    click.echo(f"  ms of CPU for each pod: {processes.cpu_ms_each(local, before, count)}", err=True)
    return [1000 * (bound[name] - moment) for name, moment in created.items()]


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=1), default=1000)
@click.option("--waiting", type=click.IntRange(min=0), default=500)
@click.option("--pods", type=click.IntRange(min=2), default=150, help="That are measured in each round.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def command(nodes: int, waiting: int, pods: int, rounds: int) -> None:
    figures: dict[str, list[dict[str, float]]] = {name: [] for name in _PARTS}
    with cluster.running(cluster.Options(node=False)) as local:
        scale.for_each(lambda number: local.api.create("/api/v1/nodes", scale.node(number)), range(nodes))
        hooks = local.api.get(names.WEBHOOK_CONFIGURATIONS[0])["webhooks"]
        for name in list(_PARTS) * rounds:
            for part in (*_PARTS["ours"], *_PARTS["baseline"]):
                local.kill(part)
            local.api.text(scale.PODS, {"gracePeriodSeconds": "0"}, method="DELETE")
            local.api.patch(names.WEBHOOK_CONFIGURATIONS[0], {"webhooks": hooks if name == "ours" else []})
            for part in _PARTS[name]:
                local.start(part)
            time.sleep(3)  # for the extender to have read the nodes, and the API server the rules
            early = _WARM_UP_SECONDS[name if waiting else "baseline"] * _PER_SECOND
            times = _milliseconds(local, waiting, early + pods, plain=name != "ours")
            found = {"p50": statistics.median(times[early:]), "p99": scale.percentile(times[early:], 99)}
            figures[name].append(found | {"warmUpMax": max(times[:early])})
            click.echo(f"{name}: { {key: round(ms) for key, ms in figures[name][-1].items()} } ms", err=True)
    medians = {
        name: {key: round(statistics.median(one[key] for one in its), 1) for key in its[0]}
        for name, its in figures.items()
    }
    ratios = (ours["p99"] / other["p99"] for ours, other in zip(*figures.values(), strict=True))
    result = {"benchmark": "latency", "milliseconds": medians, "ratio": round(statistics.median(ratios), 2)}
    click.echo(json.dumps(result))
