"""The same arrivals through the simulation and through a real API server, kube-scheduler and gpuslice."""

import json
import pathlib
import time
from typing import Any

import click
import numpy as np

from bench.support import openb, synthetic
from cli.simulation import experiment, workloads
from deploy.local import cluster
from deploy.local.artifacts import images
from gpuslice.api import names
from gpuslice.k8s import kube

_PODS = "/api/v1/namespaces/default/pods"
_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.01
_SETTLE_SECONDS = 2  # nothing tells when the scheduler's and the extender's watches have every node
_MOST_POINTS_APART = 1


def sample(workload: workloads.Workload, nodes: int, seed: int) -> workloads.Workload:
    chosen = np.random.default_rng(seed).permutation(len(workload.machines))[:nodes]
    return workload._replace(machines=[workload.machines[index] for index in chosen])


def _node(machine: workloads.Machine) -> dict[str, Any]:
    node = workloads.node(machine)
    amounts = {**node.status.allocatable, "pods": "1000"}
    return {
        "metadata": {"name": machine.name, "annotations": node.metadata.annotations},
        "status": {"capacity": amounts, "allocatable": amounts},
    }


def _pod(name: str, shape: workloads.Shape) -> dict[str, Any]:
    """As a user would write it, so that the webhook has its part."""
    limits = {}
    if shape.cards:
        limits = {
            names.CARDS: shape.cards,
            names.MEMORY_PERCENT: shape.cards * shape.ask.memory_percent,
            names.CORE: shape.cards * shape.ask.core,
        }
    resources = {"requests": shape.requests, "limits": limits}
    annotations = {names.MODELS: ",".join(shape.models)} if shape.models else {}
    containers = [{"name": "main", "image": images.NAME, "resources": resources}]
    return {
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"schedulerName": names.SCHEDULER, "containers": containers},
    }


def _is_placed(api: kube.Client, name: str, shape: workloads.Shape) -> bool:
    api.create(_PODS, _pod(name, shape))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        pod = api.get(f"{_PODS}/{name}")
        if pod["spec"].get("nodeName"):
            return True
        if any(
            condition.get("reason") == "Unschedulable" for condition in pod["status"].get("conditions", ())
        ):
            api.delete(f"{_PODS}/{name}", {"gracePeriodSeconds": "0"})
            return False
    raise click.ClickException(f"{name} was neither bound nor refused in {_PATIENCE_SECONDS} s")


def through_kubernetes(drawn: workloads.Workload) -> experiment.Figures:
    with cluster.running(cluster.Options(node=False)) as local:
        for machine in drawn.machines:
            local.api.create("/api/v1/nodes", _node(machine))
        time.sleep(_SETTLE_SECONDS)
        placed = [_is_placed(local.api, f"pod-{number}", shape) for number, shape in enumerate(drawn.pods)]
    return experiment.measure(drawn, placed).figures


@click.command(help=__doc__)
@openb.option(required=False)
@click.option("--nodes", type=click.IntRange(min=1), default=60)
@click.option("--seed", type=click.IntRange(min=0), default=11)
def command(traces: pathlib.Path | None, nodes: int, seed: int) -> None:
    workload = (
        sample(openb.load(traces, "default"), nodes, seed) if traces else synthetic.workload(nodes, seed)
    )
    drawn = experiment.draw(workload, seed)
    simulated, replayed = experiment.run(drawn, "least-waste").figures, through_kubernetes(drawn)
    apart = abs(replayed.allocated_at_100 - simulated.allocated_at_100)
    result = {
        "benchmark": "replay",
        "workload": "default" if traces else "synthetic",
        "nodes": len(drawn.machines),
        "pods": len(drawn.pods),
        "simulated": experiment.as_json(simulated),
        "replayed": experiment.as_json(replayed),
        "pointsApart": round(apart, 3),
    }
    click.echo(json.dumps(result))
    if apart > _MOST_POINTS_APART:
        raise click.ClickException(f"the replay is {apart:.2f} points from the simulation")
