"""Pods bound a second by a real kube-scheduler: behind our extender, behind an idle one, and alone."""

import json
import random
import statistics

import click
import yaml

from bench.support import backlog, idle, scale
from deploy.local import cluster


def _rate(local: cluster.Cluster, pods: int, extender_port: int | None, config: str) -> float:
    """All pods wait before the scheduler starts, so that creating them is not part of the figure."""
    rng = random.Random(1)
    scale.for_each(
        lambda pod: local.api.create(scale.PODS, pod), [scale.mixed_pod(rng, f"p{n}") for n in range(pods)]
    )
    settings = yaml.safe_load(config)
    if extender_port is None:
        del settings["extenders"]
    else:
        settings["extenders"][0]["urlPrefix"] = f"http://127.0.0.1:{extender_port}"
    local.processes.state.write("scheduler.yaml", yaml.safe_dump(settings))
    local.start("scheduler")
    rate = backlog.bind_rate(local, pods)
    local.stop("scheduler")
    local.api.text(scale.PODS, {"gracePeriodSeconds": "0"}, method="DELETE")
    return rate


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=1), default=1000)
@click.option("--pods", type=click.IntRange(min=2), default=3000)
@click.option("--rounds", type=click.IntRange(min=1), default=1)
def command(nodes: int, pods: int, rounds: int) -> None:
    with cluster.running(cluster.Options(node=False)) as local:
        local.stop("scheduler")
        local.stop("default-scheduler")
        scale.for_each(lambda number: local.api.create("/api/v1/nodes", scale.node(number)), range(nodes))
        config = (local.processes.state.directory / "scheduler.yaml").read_text()
        ours = int(yaml.safe_load(config)["extenders"][0]["urlPrefix"].rpartition(":")[2])
        baseline = local.processes.port()
        local.processes.launch("idle", idle.command_line(baseline, "--kubeconfig", local.kubeconfig))
        rates: dict[str, list[float]] = {"ours": [], "baseline": [], "noExtender": []}
        for _ in range(rounds):
            for name, port in zip(rates, (ours, baseline, None), strict=True):
                # Our watches must not take the baselines' CPU.
                (local.start if name == "ours" else local.kill)("extender")
                if name == "ours":
                    local.processes.wait("the extender", lambda: local.is_ready("extender"), "extender")
                rates[name].append(_rate(local, pods, port, config))
                click.echo(f"{name}: {rates[name][-1]:.0f} pods a second", err=True)
    mean = {name: round(statistics.harmonic_mean(samples), 1) for name, samples in rates.items()}
    ratios = {
        "ratio": mean["ours"] / mean["baseline"],
        "ratioToNoExtender": mean["ours"] / mean["noExtender"],
    }
    result = {"benchmark": "schedule", "nodes": nodes, "pods": pods, "podsPerSecond": mean}
    click.echo(json.dumps(result | {name: round(ratio, 2) for name, ratio in ratios.items()}))
