"""The stand-in's Node object."""

from collections.abc import Mapping

from deploy.local.standin import workloads
from gpuslice.api import objects
from gpuslice.k8s import kube

_RESOURCES = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "250"}
_NOT_READY = "node.kubernetes.io/not-ready"
_CONFLICT = 409


def register(api: kube.Client, name: str) -> None:
    """Also lifts the taint that every new node gets, since no node-lifecycle controller does."""
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    try:
        api.create("/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
    except kube.ApiError as error:
        if error.status != _CONFLICT:
            raise
    path = f"/api/v1/nodes/{name}"
    for position, taint in reversed(list(enumerate(api.read(path, objects.Node).spec.taints))):
        if taint.key == _NOT_READY:
            where = f"/spec/taints/{position}"
            api.patch(
                path,
                [
                    {"op": "test", "path": f"{where}/key", "value": _NOT_READY},
                    {"op": "remove", "path": where},
                ],
            )


def report(api: kube.Client, name: str, devices: Mapping[str, tuple[int, int]]) -> None:
    now = workloads.now()
    ready = {"type": "Ready", "status": "True", "reason": "StandIn", "lastHeartbeatTime": now}
    status = {
        "capacity": _RESOURCES | {resource: str(count) for resource, (count, _) in devices.items()},
        "allocatable": _RESOURCES | {resource: str(healthy) for resource, (_, healthy) in devices.items()},
        "conditions": [ready | {"lastTransitionTime": now}],
    }
    api.patch(f"/api/v1/nodes/{name}/status", {"status": status})
