"""The agent's CPU and peak memory as the chart's pod, while it meters 100 containers on 8 cards.

The kubelet, the containers and pynvml are real. The library under pynvml is the tests' stand-in, so the
time and memory that NVIDIA's own takes are not in the figures.
"""

import contextlib
import json
import os
import pathlib
import shutil
import time
from typing import Any, NamedTuple

import click

from agent.cgroup import cgroup_paths
from agent.controllers import watchdog
from bench.support import scale, standin_agent
from deploy.local import cluster, messages
from deploy.local.artifacts import images
from gpuslice.api import names, records

_CONTAINERS_PER_POD = 4
_SHARE_MIB = 1024
_CARD_MIB = 16384  # for 16 shares, so that the containers need most of the cards
_SETTLE_SECONDS = 5


class _User(NamedTuple):
    pod: str
    container: str
    uuid: str
    used_mib: int


def _run_pods(local: cluster.Cluster, count: int) -> list[dict[str, Any]]:
    resources = {"limits": {names.MEMORY: f"{_SHARE_MIB}Mi"}}
    for first in range(0, count, _CONTAINERS_PER_POD):
        numbers = range(first, min(first + _CONTAINERS_PER_POD, count))
        containers = [{"name": f"c{n}", "image": images.NAME, "resources": resources} for n in numbers]
        local.api.create(scale.PODS, {"metadata": {"name": f"p{first}"}, "spec": {"containers": containers}})
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        pods: list[dict[str, Any]] = local.api.get(scale.PODS)["items"]
        if sum("running" in status["state"] for pod in pods for status in _statuses(pod)) == count:
            return pods
        time.sleep(1)
    raise click.ClickException("not every container ran within 5 minutes; ask for fewer, or for more cards")


def _statuses(pod: dict[str, Any]) -> list[dict[str, Any]]:
    return list(pod["status"].get("containerStatuses", ()))


def _report(pods: list[dict[str, Any]], listing: pathlib.Path) -> set[_User]:
    """Has the stand-in list a process of each container, by its PID on the node, with a use of its own."""
    users: set[_User] = set()
    uses = []
    for pod in pods:
        placement = records.decode(records.Placement, pod["metadata"]["annotations"][names.PLACEMENT])
        for status in _statuses(pod):
            (share,) = placement.containers[status["name"]]
            user = _User(pod["metadata"]["name"], status["name"], share.uuid, 100 + len(users))
            users.add(user)
            uses.append((user.uuid, standin_agent.pids(status)[0], user.used_mib))
    standin_agent.report(listing, uses)
    return users


def _metered(local: cluster.Cluster) -> set[_User]:
    with contextlib.suppress(messages.ClusterError):
        return {
            _User(use["pod"].rpartition("/")[2], use["container"], use["uuid"], use["usedMiB"])
            for use in json.loads(local.get("agent", "/usage"))["containers"]
        }
    return set()


def _cpu_seconds(container: dict[str, Any]) -> float:
    """The CPU time of every process in the container, and of their children that have ended."""
    stats = [(cgroup_paths.PROC / str(pid) / "stat").read_text() for pid in _pids(container)]
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def _pids(container: dict[str, Any]) -> list[int]:
    if pids := standin_agent.pids(container):
        return pids
    raise click.ClickException("the agent ended during the measurement; set KEEP_LOGS=DIR and read its log")


def _seconds_to_report(
    local: cluster.Cluster, pod: dict[str, Any], uuid: str, listing: pathlib.Path
) -> float:
    """The time from a container going over its share until the API server has the Event."""
    standin_agent.report(listing, [(uuid, _pids(_statuses(pod)[0])[0], 2 * _SHARE_MIB)])
    began = time.monotonic()
    query = {"fieldSelector": f"reason={watchdog.OVER_SHARE}"}
    local.processes.wait("the report", lambda: local.api.get("/api/v1/events", query)["items"])
    return time.monotonic() - began


@click.command(help=__doc__)
@click.option("--cards", type=click.IntRange(min=1, max=records.MAX_CARDS), default=8)
@click.option("--containers", type=click.IntRange(min=1, max=400), default=100)
@click.option("--seconds", type=click.IntRange(min=1), default=30)
def command(cards: int, containers: int, seconds: int) -> None:
    if not shutil.which("cc"):
        raise click.ClickException("the stand-in for NVML needs a C compiler named cc; install gcc")
    uuids = [f"GPU-{number:08x}" for number in range(cards)]
    with (
        cluster.running(cluster.Options(kubelet="real")) as local,
        standin_agent.running(local, uuids, _CARD_MIB) as listing,
    ):
        assert local.release
        pods = _run_pods(local, containers)
        users = _report(pods, listing)
        (pod,) = local.release.pods("agent")
        (agent,) = _statuses(pod)
        time.sleep(_SETTLE_SECONDS)
        before, began, spent = _metered(local), time.monotonic(), _cpu_seconds(agent)
        time.sleep(seconds)
        percent = 100 * (_cpu_seconds(agent) - spent) / (time.monotonic() - began)
        metered = len(users & before & _metered(local))
        peak_kib = sum(int(standin_agent.status(pid, "VmHWM")[0]) for pid in _pids(agent))
        first = (pods[0]["metadata"]["name"], _statuses(pods[0])[0]["name"])
        uuid = next(user.uuid for user in users if user[:2] == first)
        reported = _seconds_to_report(local, pods[0], uuid, listing)
    sizes = {"cards": cards, "containers": containers, "metered": metered, "seconds": seconds}
    figures = {
        "cpu_percent": round(percent, 2),
        "peak_rss_mib": round(peak_kib / 1024, 1),
        "report_seconds": round(reported, 1),
    }
    click.echo(json.dumps({"benchmark": "agent", **sizes, **figures}))
    if metered != containers:
        raise click.ClickException(
            f"only {metered} of {containers} were metered, so the figures do not count"
        )
