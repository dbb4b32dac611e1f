"""Pods bound a second by a real kube-scheduler: behind our extender, behind an idle one, and alone."""

import json
import random
import statistics

import click
import yaml

from bench.support import backlog, idle, scale
from deploy.local import cluster
from gpuslice.api import names
from gpuslice.k8s import kube

_QUEUES, _GANG_SIZE = 50, 10
_POLICIES = kube.namespaced(names.NAMESPACE, "configmaps")


def _pods(count: int, *, in_teams: bool) -> list[scale.Manifest]:
    """In teams, each hundred pods begin with a gang, and each ten are in the next queue's namespace."""
    rng = random.Random(1)
    pods = [scale.mixed_pod(rng, f"p{number}") for number in range(count)]
    for number, pod in enumerate(pods if in_teams else ()):
        metadata, gang = pod["metadata"], number - number % (10 * _GANG_SIZE)
        metadata["namespace"] = f"team-{number // _GANG_SIZE % _QUEUES}"
        if number < gang + _GANG_SIZE <= count:
            metadata["annotations"] = {names.GANG: f"g{gang}", names.GANG_SIZE: str(_GANG_SIZE)}
            pod["spec"] = pods[gang]["spec"]
    return pods


def _create_queues(local: cluster.Cluster, cards: int) -> None:
    head = f"apiVersion: gpuslice.io/v1\nkind: Queue\nguarantee: {{cards: {max(cards // _QUEUES, 1)}}}"
    teams = [f"team-{number}" for number in range(_QUEUES)]
    data = {team: f"{head}\nname: {team}\nmatch: {{namespaces: [{team}]}}" for team in teams}
    local.api.create(
        _POLICIES, {"metadata": {"name": "teams", "labels": {names.POLICY: "true"}}, "data": data}
    )


def _rate(
    local: cluster.Cluster, pods: list[scale.Manifest], extender_port: int | None, config: str
) -> float:
    """All pods wait before the scheduler starts, so that creating them is not part of the figure."""
    paths = [kube.namespaced(pod["metadata"]["namespace"], "pods") for pod in pods]
    scale.for_each(lambda pair: local.api.create(*pair), zip(paths, pods, strict=True))
    settings = yaml.safe_load(config)
    if extender_port is None:
        del settings["extenders"]
    else:
        settings["extenders"][0]["urlPrefix"] = f"http://127.0.0.1:{extender_port}"
    local.processes.state.write("scheduler.yaml", yaml.safe_dump(settings))
    local.start("scheduler")
    rate = backlog.bind_rate(local, len(pods))
    local.stop("scheduler")
    scale.for_each(
        lambda path: local.api.text(path, {"gracePeriodSeconds": "0"}, method="DELETE"), set(paths)
    )
    return rate


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=1), default=1000)
@click.option("--pods", type=click.IntRange(min=2), default=3000)
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--teams", is_flag=True, help="Also with 50 queues, and a tenth of the pods in gangs.")
def command(nodes: int, pods: int, rounds: int, teams: bool = False) -> None:
    with cluster.running(cluster.Options(node=False)) as local:
        local.stop("scheduler")
        local.stop("default-scheduler")
        scale.for_each(lambda number: local.api.create("/api/v1/nodes", scale.node(number)), range(nodes))
        for number in range(_QUEUES * teams):
            local.api.create("/api/v1/namespaces", {"metadata": {"name": f"team-{number}"}})
        config = (local.processes.state.directory / "scheduler.yaml").read_text()
        ours = int(yaml.safe_load(config)["extenders"][0]["urlPrefix"].rpartition(":")[2])
        baseline = local.processes.port()
        local.processes.launch("idle", idle.command_line(baseline, "--kubeconfig", local.kubeconfig))

        ports = {"ours": ours, **({"teams": ours} if teams else {}), "baseline": baseline, "noExtender": None}
        rates: dict[str, list[float]] = {name: [] for name in ports}
        for _ in range(rounds):
            for name, port in ports.items():
                local.kill("extender")  # our watches must not take the baselines' CPU
                if name == "teams":
                    _create_queues(local, nodes * scale.CARDS_PER_NODE)
                if port == ours:
                    local.start("extender")
                    local.processes.wait("the extender", lambda: local.is_ready("extender"), "extender")
                rates[name].append(_rate(local, _pods(pods, in_teams=name == "teams"), port, config))
                click.echo(f"{name}: {rates[name][-1]:.0f} pods a second", err=True)
                if name == "teams":
                    local.api.delete(f"{_POLICIES}/teams")

    def ratio(name: str, other: str) -> float:
        return round(statistics.median(map(float.__truediv__, rates[name], rates[other])), 2)

    median = {name: round(statistics.median(samples), 1) for name, samples in rates.items()}
    result = {"benchmark": "schedule", "nodes": nodes, "pods": pods, "podsPerSecond": median}
    result |= {"ratio": ratio("ours", "baseline"), "ratioToNoExtender": ratio("ours", "noExtender")}
    click.echo(json.dumps(result | ({"teamsToPlain": ratio("teams", "ours")} if teams else {})))
