"""Runs the chart's agent as on a machine with real cards, with the tests' stand-ins for NVML and MPS."""

import contextlib
import copy
import pathlib
import runpy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from agent.cgroup import cgroup_paths
from deploy.local import cluster, layout
from deploy.local.components import helm_release
from gpuslice.api import names
from gpuslice.text import units

_DAEMON_SET = f"/apis/apps/v1/namespaces/{names.NAMESPACE}/daemonsets/gpuslice-agent"
_MPS_DAEMON_SET = _DAEMON_SET.replace("gpuslice-agent", "gpuslice-mps")
_MPS_PODS = {"labelSelector": "app.kubernetes.io/component=mps"}
_STANDINS = layout.CHECKOUT / "tests/agent/vendors/nvidia"
_MOUNT = "/standin"


@contextlib.contextmanager
def running(local: cluster.Cluster, uuids: Sequence[str], card_mib: int) -> Iterator[pathlib.Path]:
    """Gives the file that `report` writes. Needs `cc`."""
    lines = (f"{uuid} ,total={card_mib * units.MIB} Tesla T4" for uuid in uuids)
    state = local.processes.state.write("nvml/state", "\n".join(["0", *lines]))
    runpy.run_path(str(_STANDINS / "standin_nvml.py"))["build"](state.parent)
    # The agent's image has no `env`.
    control = (_STANDINS / "mps_control.py").read_text().replace("/usr/bin/env ", "/usr/local/bin/", 1)
    local.processes.state.write("nvml/nvidia-cuda-mps-control", control).chmod(0o755)
    usual = local.api.get(_DAEMON_SET)["spec"]["template"]["spec"]
    spec = copy.deepcopy(usual)
    (agent,) = spec["containers"]
    agent["args"] = [arg for arg in agent["args"] if not arg.startswith(("--cards", "--attach"))]
    # As the chart installs it by default. The local cluster's is privileged, to attach cards.
    rendered = local.render_chart()
    daemon_sets = {
        document["metadata"]["name"]: document for document in rendered if document["kind"] == "DaemonSet"
    }
    default = daemon_sets["gpuslice-agent"]["spec"]["template"]["spec"]
    agent["securityContext"] = default["containers"][0]["securityContext"]
    usual_mps = local.api.get(_MPS_DAEMON_SET)["spec"]["template"]["spec"]
    owners = {
        path: local.api.get(path)["metadata"]["managedFields"] for path in (_DAEMON_SET, _MPS_DAEMON_SET)
    }

    def roll_out(agents: dict[str, Any], mps: dict[str, Any]) -> None:
        assert local.release
        for path, wanted in ((_DAEMON_SET, agents), (_MPS_DAEMON_SET, mps)):
            local.api.patch(path, [{"op": "replace", "path": "/spec/template/spec", "value": wanted}])
        replace_mps_pod(local)
        local.release.wait_ready()

    try:
        roll_out(_with_standins(spec, state), _with_standins(usual_mps, state))
        local.processes.wait("the cards", lambda: [card.uuid for card in local.inventory().cards] == uuids)
        yield state.with_suffix(".processes")
    finally:
        roll_out(usual, usual_mps)
        for path, before in owners.items():  # or Helm could no longer change the fields that were patched
            local.api.patch(path, {"metadata": {"managedFields": before}})
        local.wait_ready()


def _with_standins(usual: dict[str, Any], state: pathlib.Path) -> dict[str, Any]:
    spec = copy.deepcopy(usual)
    (container,) = spec["containers"]
    container["env"] += [
        {"name": "LD_LIBRARY_PATH", "value": f"{_MOUNT}:/usr/local/lib"},
        {"name": "PATH", "value": f"{_MOUNT}:/usr/local/bin"},
        {"name": "STANDIN_NVML", "value": f"{_MOUNT}/{state.name}"},
    ]
    container["volumeMounts"].append({"name": "standin", "mountPath": _MOUNT, "readOnly": True})
    spec["volumes"].append({"name": "standin", "hostPath": {"path": str(state.parent)}})
    return spec


def mps_pod(local: cluster.Cluster) -> dict[str, Any] | None:
    """The node's MPS pod, if it runs and is not ending."""
    pods = local.api.get(helm_release.PODS, {**_MPS_PODS, "fieldSelector": "status.phase=Running"})["items"]
    return next((pod for pod in pods if "deletionTimestamp" not in pod["metadata"]), None)


def replace_mps_pod(local: cluster.Cluster) -> None:
    """Deletes it, as an administrator does, once its controller has seen the present template."""

    def seen() -> bool:
        found = local.api.get(_MPS_DAEMON_SET)
        return bool(found["status"].get("observedGeneration") == found["metadata"]["generation"])

    local.processes.wait("the MPS pod's controller", seen)
    local.api.delete(helm_release.PODS, _MPS_PODS)
    local.processes.wait("a new MPS pod", lambda: mps_pod(local), "kubelet")


def report(listing: pathlib.Path, uses: Iterable[tuple[str, int, int]]) -> None:
    """Has the library list these processes: each a card, one of this machine's PIDs, and MiB."""
    # Of a process's PIDs, the last is inside its container and the one before is the node's.
    lines = (f"{uuid} C {status(pid, 'NSpid')[-2]} {mib} 5\n" for uuid, pid, mib in uses)
    listing.with_suffix(".new").write_text("".join(lines))
    listing.with_suffix(".new").replace(listing)


def pids(container_status: dict[str, Any]) -> list[int]:
    """The PIDs of a container's processes, oldest first."""
    wanted = container_status["containerID"].rpartition("/")[2]
    every = sorted(int(path.name) for path in cgroup_paths.PROC.glob("[0-9]*"))
    return [pid for pid in every if (place := cgroup_paths.of_process(pid)) and wanted in place.container_ids]


def status(pid: int, field: str) -> list[str]:
    lines = (cgroup_paths.PROC / str(pid) / "status").read_text().splitlines()
    return next(line.split()[1:] for line in lines if line.startswith(f"{field}:"))
