"""GPU pods created a second through a real API server: behind our webhook, behind an idle one, and alone."""

import itertools
import json
import random
import statistics
import time
from typing import Any

import click

from bench.support import idle, processes, scale
from deploy.local import cluster
from gpuslice.api import names

_RULES = names.WEBHOOK_CONFIGURATIONS[0]
_SETTLE_SECONDS = 0.5  # for the API server to take up the changed rules
_serial = itertools.count()


def _rate(local: cluster.Cluster, rules: list[dict[str, Any]], count: int, *, admitted: bool) -> float:
    local.api.patch(_RULES, {"webhooks": rules})
    time.sleep(_SETTLE_SECONDS)
    rng = random.Random(1)
    pods = [scale.mixed_pod(rng, f"p{next(_serial)}") for _ in range(count)]

    def create(pod: scale.Manifest) -> None:
        if (names.INTENT in local.api.create(scale.PODS, pod)["metadata"].get("annotations", {})) != admitted:
            raise click.ClickException("a pod went through the wrong webhook")

    before, began = processes.cpu_seconds(local), time.monotonic()
    scale.for_each(create, pods)
    rate = count / (time.monotonic() - began)
    click.echo(
        f"{rate:.0f} pods a second; ms of CPU for each: {processes.cpu_ms_each(local, before, count)}",
        err=True,
    )
    return rate


@click.command(help=__doc__)
@click.option("--pods", type=click.IntRange(min=1), default=400, help="In each round.")
@click.option(
    "--rounds", type=click.IntRange(min=1), default=10, help="Many short ones even out a noisy machine."
)
def command(pods: int, rounds: int) -> None:
    with cluster.running(cluster.Options(node=False)) as local:
        for component in ("scheduler", "default-scheduler", "extender"):
            local.kill(component)
        port = local.processes.port()
        local.processes.launch(
            "idle", idle.command_line(port, "--tls-dir", local.processes.state.directory / "webhook")
        )
        ours = local.api.get(_RULES)["webhooks"]
        # One plain rule, as the least that a webhook can be: our match conditions count against us.
        target = ours[0]["clientConfig"] | {"url": f"https://127.0.0.1:{port}/mutate"}
        variants = {
            "ours": ours,
            "baseline": [ours[0] | {"clientConfig": target, "matchConditions": []}],
            "noWebhook": [],
        }
        rates: dict[str, list[float]] = {name: [] for name in variants}
        for _ in range(rounds):
            for name, rules in variants.items():
                rates[name].append(_rate(local, rules, pods, admitted=name == "ours"))
    mean = {name: round(statistics.harmonic_mean(samples), 1) for name, samples in rates.items()}
    ratios = {
        "ratio": mean["ours"] / mean["baseline"],
        "ratioToNoWebhook": mean["ours"] / mean["noWebhook"],
    }
    result = {"benchmark": "admit", "podsPerSecond": mean}
    click.echo(json.dumps(result | {name: round(ratio, 2) for name, ratio in ratios.items()}))
