"""Finds the pods in an object of any kind, such as KServe's, KubeRay's or Argo's, by their shape."""

from collections.abc import Iterator
from typing import Any

Template = dict[str, Any]

_HOLD_NO_MORE = ("metadata", "status", "containers", "initContainers", "volumes")


def templates(value: Any, path: str = "", metadata: Any = None) -> Iterator[tuple[str, Template]]:
    """Each with the path to it. `metadata` is the nearest that stands above `value` within the object."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from templates(item, f"{path}[{index}]")
    if not isinstance(value, dict):
        return
    # KServe passes an object's own annotations on to its pods, and those that stand beside its containers.
    inherits = path or str(value.get("apiVersion")).startswith("serving.kserve.io/")
    own = {key: value[key] for key in ("annotations", "labels") if key in value}
    metadata = own or value.get("podMetadata") or (value.get("metadata") if inherits else None) or metadata
    if _are_containers(value.get("containers")):
        yield path, _template(metadata, value)
    elif _is_container(value):
        yield path, _template(metadata, {"containers": [value]})
        return
    for key, item in value.items():
        if key not in _HOLD_NO_MORE:
            within = {"resources": item} if key == "resourcesPerNode" else item  # Kubeflow's TrainJob
            yield from templates(within, f"{path}.{key}".lstrip("."), metadata)


def _are_containers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _is_container(value: dict[str, Any]) -> bool:
    """One that stands alone. Its image may come from elsewhere, and a volume has `resources` too."""
    resources = value.get("resources")
    if not isinstance(resources, dict):
        return (
            isinstance(value.get("image"), str)
            and bool({"command", "args", "source"} & value.keys())
            and "resourcesPerNode" not in value
        )
    amounts = (resources.get(side) for side in ("limits", "requests"))
    return any(name != "storage" for side in amounts if isinstance(side, dict) for name in side)


def _template(metadata: Any, spec: dict[str, Any]) -> Template:
    containers = [{**container, "name": container.get("name") or "main"} for container in spec["containers"]]
    return {"metadata": metadata or {}, "spec": {**spec, "containers": containers}}
