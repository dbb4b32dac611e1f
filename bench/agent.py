"""The agent's CPU and peak memory as the chart's pod, while it meters 100 containers on 8 cards.

The kubelet, the containers and pynvml are real. The library under pynvml is the tests' stand-in, so the
time and memory that NVIDIA's own takes are not in the figures.
"""

import contextlib
import json
import os
import pathlib
import runpy
import shutil
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from agent import cgroups
from bench import scale
from deploy.local import cluster, image, layout, messages
from gpuslice import names, records, units

_DAEMON_SET = f"/apis/apps/v1/namespaces/{names.NAMESPACE}/daemonsets/gpuslice-agent"
_MOUNT = "/standin"
_CONTAINERS_PER_POD = 4
_SHARE_MIB = 1024
_CARD_MIB = 16384  # for 16 shares, so that the containers need most of the cards
_SETTLE_SECONDS = 5


class _User(NamedTuple):
    pod: str
    container: str
    uuid: str
    used_mib: int


def _use_standin(local: cluster.Cluster, uuids: list[str]) -> pathlib.Path:
    """Replaces the agent with one that asks NVML. Gives the file that lists the cards' processes."""
    lines = (f"{uuid} ,total={_CARD_MIB * units.MIB} Tesla T4" for uuid in uuids)
    state = local.processes.state.write("nvml/state", "\n".join(["0", *lines]))
    runpy.run_path(str(layout.CHECKOUT / "tests/agent/standin_nvml.py"))["build"](state.parent)
    spec = local.api.get(_DAEMON_SET)["spec"]["template"]["spec"]
    agent = next(each for each in spec["containers"] if each["name"] == "agent")
    agent["args"] = [each for each in agent["args"] if not each.startswith("--cards")]
    agent["env"] += [
        {"name": "LD_LIBRARY_PATH", "value": f"{_MOUNT}:/usr/local/lib"},
        {"name": "STANDIN_NVML", "value": f"{_MOUNT}/{state.name}"},
    ]
    agent["volumeMounts"].append({"name": "standin", "mountPath": _MOUNT, "readOnly": True})
    spec["volumes"].append({"name": "standin", "hostPath": {"path": str(state.parent)}})
    local.api.patch(_DAEMON_SET, {"spec": {"template": {"spec": spec}}})
    local.processes.wait("the cards", lambda: [card.uuid for card in local.inventory().cards] == uuids)
    local.wait_ready()
    return state.with_suffix(".processes")


def _run_pods(local: cluster.Cluster, count: int) -> list[dict[str, Any]]:
    resources = {"limits": {names.MEMORY: f"{_SHARE_MIB}Mi"}}
    for first in range(0, count, _CONTAINERS_PER_POD):
        numbers = range(first, min(first + _CONTAINERS_PER_POD, count))
        containers = [{"name": f"c{n}", "image": image.NAME, "resources": resources} for n in numbers]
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


def _processes() -> Iterator[tuple[tuple[str, ...], int]]:
    for path in cgroups.PROC.glob("[0-9]*"):
        if place := cgroups.of_process(int(path.name)):
            yield place.container_ids, int(path.name)


def _container_id(status: dict[str, Any]) -> str:
    return str(status["containerID"]).rpartition("/")[2]


def _status(pid: int, field: str) -> list[str]:
    lines = (cgroups.PROC / str(pid) / "status").read_text().splitlines()
    return next(line.split()[1:] for line in lines if line.startswith(f"{field}:"))


def _report(pods: list[dict[str, Any]], listing: pathlib.Path) -> set[_User]:
    """Has the stand-in list a process of each container, by its PID on the node, with a use of its own."""
    pids = {each: pid for ids, pid in _processes() for each in ids}
    users: set[_User] = set()
    lines = []
    for pod in pods:
        placement = records.decode(records.Placement, pod["metadata"]["annotations"][names.PLACEMENT])
        for status in _statuses(pod):
            (share,) = placement.containers[status["name"]]
            user = _User(pod["metadata"]["name"], status["name"], share.uuid, 100 + len(users))
            pid = _status(pids[_container_id(status)], "NSpid")[-2]  # the last is inside the container
            users.add(user)
            lines.append(f"{user.uuid} C {pid} {user.used_mib} 5\n")
    listing.with_suffix(".new").write_text("".join(lines))
    listing.with_suffix(".new").replace(listing)
    return users


def _metered(local: cluster.Cluster) -> set[_User]:
    with contextlib.suppress(messages.ClusterError):
        return {
            _User(each["pod"].rpartition("/")[2], each["container"], each["uuid"], each["usedMiB"])
            for each in json.loads(local.get("agent", "/usage"))["containers"]
        }
    return set()


def _cpu_seconds(container_id: str) -> float:
    """Of every process in the container, and of their children that have ended."""
    stats = [(cgroups.PROC / str(pid) / "stat").read_text() for pid in _pids(container_id)]
    ticks = sum(int(each) for stat in stats for each in stat.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def _pids(container_id: str) -> list[int]:
    if pids := [pid for ids, pid in _processes() if container_id in ids]:
        return pids
    raise click.ClickException("the agent ended during the measurement; set KEEP_LOGS=DIR and read its log")


@click.command(help=__doc__)
@click.option("--cards", type=click.IntRange(min=1, max=records.MAX_CARDS), default=8)
@click.option("--containers", type=click.IntRange(min=1, max=400), default=100)
@click.option("--seconds", type=click.IntRange(min=1), default=30)
def command(cards: int, containers: int, seconds: int) -> None:
    if not shutil.which("cc"):
        raise click.ClickException("the stand-in for NVML needs a C compiler named cc; install gcc")
    with cluster.running(cluster.Options(kubelet="real")) as local:
        assert local.release
        listing = _use_standin(local, [f"GPU-{number:08x}" for number in range(cards)])
        users = _report(_run_pods(local, containers), listing)
        (pod,) = local.release.pods("agent")
        (agent,) = (_container_id(each) for each in _statuses(pod) if each["name"] == "agent")
        time.sleep(_SETTLE_SECONDS)
        before, began, spent = _metered(local), time.monotonic(), _cpu_seconds(agent)
        time.sleep(seconds)
        percent = 100 * (_cpu_seconds(agent) - spent) / (time.monotonic() - began)
        metered = len(users & before & _metered(local))
        peak_kib = sum(int(_status(pid, "VmHWM")[0]) for pid in _pids(agent))
    sizes = {"cards": cards, "containers": containers, "metered": metered, "seconds": seconds}
    figures = {"cpu_percent": round(percent, 2), "peak_rss_mib": round(peak_kib / 1024, 1)}
    click.echo(json.dumps({"benchmark": "agent", **sizes, **figures}))
    if metered != containers:
        raise click.ClickException(f"only {metered} of {containers} were metered, so the figures are void")
