"""JSON patch operations for the edits that admission makes.

Each function gives nothing when the pod is already as wanted, which is what makes admission idempotent.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from webhook.model import pods

Operation = dict[str, Any]
Changes = Mapping[str, str | None]  # None removes the key


def annotations(pod: pods.Pod, changes: Changes) -> Iterator[Operation]:
    if pod.metadata is None:
        if added := _added(changes):
            yield add("/metadata", {"annotations": added})
    else:
        yield from fields("/metadata/annotations", pod.metadata.annotations, changes)


def scheduler(pod: pods.Pod, name: str) -> Iterator[Operation]:
    if pod.spec.scheduler_name != name:
        yield add("/spec/schedulerName", name)


def resources(member: pods.PodContainer, changes: Changes) -> Iterator[Operation]:
    """Edits limits and requests alike, since Kubernetes wants them equal for an extended resource."""
    path, current = f"{member.pointer}/resources", member.container.resources
    if current is None:
        if added := _added(changes):
            yield add(path, {"limits": added, "requests": dict(added)})
    else:
        yield from fields(f"{path}/limits", current.limits, changes)
        yield from fields(f"{path}/requests", current.requests, changes)


def variable(member: pods.PodContainer, wanted: Mapping[str, Any]) -> Iterator[Operation]:
    """Sets every `env` entry of that name, so that it does not matter which one wins."""
    path, found = f"{member.pointer}/env", member.container.variables(wanted["name"])
    if member.container.env is None:
        yield add(path, [copy.deepcopy(wanted)])
    elif not found:
        yield add(f"{path}/-", copy.deepcopy(wanted))
    for index, entry in found:
        if (entry.value, entry.value_from) != (wanted.get("value"), wanted.get("valueFrom")):
            yield {"op": "replace", "path": f"{path}/{index}", "value": copy.deepcopy(wanted)}


def from_annotation(name: str, key: str) -> dict[str, Any]:
    """An `env` entry that the kubelet reads from the pod as the container starts."""
    source = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{key}']"}
    return {"name": name, "valueFrom": {"fieldRef": source}}


def tolerations(pod: pods.Pod, keys: Iterable[str]) -> Iterator[Operation]:
    """Tolerates the NoSchedule taints with these keys. An empty key stands for all of them."""
    current = pod.spec.tolerations
    covered = {
        toleration.get("key") or ""
        for toleration in current or ()
        if toleration.get("operator") == "Exists" and toleration.get("effect") in (None, "", "NoSchedule")
    }
    added = [
        {**({"key": key} if key else {}), "operator": "Exists", "effect": "NoSchedule"}
        for key in dict.fromkeys(keys)
        if covered.isdisjoint((key, ""))
    ]
    if current is not None:
        yield from (add("/spec/tolerations/-", toleration) for toleration in added)
    elif added:
        yield add("/spec/tolerations", added)


def labels(pod: pods.Pod, changes: Changes) -> Iterator[Operation]:
    return fields("/metadata/labels", pod.metadata.labels if pod.metadata else None, changes)


def remove_items(path: str, indexes: Iterable[int]) -> Iterator[Operation]:
    for index in sorted(indexes, reverse=True):
        yield {"op": "remove", "path": f"{path}/{index}"}


def fields(path: str, current: Mapping[str, Any] | None, wanted: Mapping[str, Any]) -> Iterator[Operation]:
    """Sets keys of the map at `path`, creating it if it is absent. None removes a key."""
    if current is None:
        if added := _added(wanted):
            yield add(path, added)
        return
    for key, value in wanted.items():
        if current.get(key) != value:
            pointer = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            yield {"op": "remove", "path": pointer} if value is None else add(pointer, value)


def _added(changes: Changes) -> dict[str, str]:
    return {key: value for key, value in changes.items() if value is not None}


def add(path: str, value: object) -> Operation:
    return {"op": "add", "path": path, "value": value}
