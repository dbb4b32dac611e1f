"""JSON patch operations for the edits that admission makes.

Each function gives nothing when the pod is already as wanted, which is what makes admission idempotent.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from gpuslice import names
from webhook import pods

Operation = dict[str, Any]
Changes = Mapping[str, str | None]  # None removes the key

_NO_DEVICES = {"name": names.VISIBLE_DEVICES, "value": names.NO_DEVICES}


def annotations(pod: pods.Pod, changes: Changes) -> Iterator[Operation]:
    if pod.metadata is None:
        if added := _added(changes):
            yield _add("/metadata", {"annotations": added})
    else:
        yield from _edit("/metadata/annotations", pod.metadata.annotations, changes)


def scheduler(pod: pods.Pod, name: str) -> Iterator[Operation]:
    if pod.spec.scheduler_name != name:
        yield _add("/spec/schedulerName", name)


def resources(member: pods.Member, changes: Changes) -> Iterator[Operation]:
    """Edits limits and requests alike, since Kubernetes wants them equal for an extended resource."""
    path, current = f"{member.pointer}/resources", member.container.resources
    if current is None:
        if added := _added(changes):
            yield _add(path, {"limits": added, "requests": dict(added)})
    else:
        yield from _edit(f"{path}/limits", current.limits, changes)
        yield from _edit(f"{path}/requests", current.requests, changes)


def hide_cards(member: pods.Member) -> Iterator[Operation]:
    """CUDA images default to every card, so a container that asked for none must be told so."""
    path, settings = f"{member.pointer}/env", _device_settings(member.container)
    if member.container.env is None:
        yield _add(path, [dict(_NO_DEVICES)])
    elif not settings:
        yield _add(f"{path}/-", dict(_NO_DEVICES))
    for index, is_void in settings:
        if not is_void:
            yield {"op": "replace", "path": f"{path}/{index}", "value": dict(_NO_DEVICES)}


def unset_devices(member: pods.Member, *, only_void: bool = False) -> Iterator[Operation]:
    """The pod's own value would win over the one that a device plugin hands out."""
    for index, is_void in reversed(_device_settings(member.container)):
        if is_void or not only_void:
            yield {"op": "remove", "path": f"{member.pointer}/env/{index}"}


def _device_settings(container: pods.Container) -> list[tuple[int, bool]]:
    return [
        (index, variable.value == names.NO_DEVICES and variable.value_from is None)
        for index, variable in enumerate(container.env or ())
        if variable.name == names.VISIBLE_DEVICES
    ]


def _edit(path: str, current: Mapping[str, object] | None, changes: Changes) -> Iterator[Operation]:
    if current is None:
        if added := _added(changes):
            yield _add(path, added)
        return
    for key, value in changes.items():
        if current.get(key) != value:
            pointer = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            yield {"op": "remove", "path": pointer} if value is None else _add(pointer, value)


def _added(changes: Changes) -> dict[str, str]:
    return {key: value for key, value in changes.items() if value is not None}


def _add(path: str, value: object) -> Operation:
    return {"op": "add", "path": path, "value": value}
