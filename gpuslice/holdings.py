"""What a pod holds of each card. The extender books by this rule, and the agent checks by it."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuslice import names, objects, records

Stages = tuple[tuple[str, ...], ...]


class Load(NamedTuple):
    """An amount of one card."""

    memory_mib: int = 0
    core: int = 0
    containers: int = 0


def total(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


def stages(spec: objects.PodSpec) -> Stages:
    """The groups of GPU containers that run at the same time.

    A plain init container runs beside only the sidecars started before it. The last group is the
    pod in its running state: sidecars and app containers.
    """
    groups: list[tuple[str, ...]] = []
    sidecars: list[str] = []
    for container in spec.init_containers:
        if container.has_slot and container.restart_policy == "Always":
            sidecars.append(container.name)
        elif container.has_slot:
            groups.append((*sidecars, container.name))
    return (*groups, (*sidecars, *(each.name for each in spec.containers if each.has_slot)))


def held(placement: records.Placement, groups: Stages) -> dict[str, Load]:
    """By card UUID, the most that any stage needs, in each dimension."""
    peak: dict[str, Load] = {}
    for group in groups:
        stage: dict[str, Load] = {}
        for container in group:
            for share in placement.containers[container]:
                memory_mib, core, containers = stage.get(share.uuid, Load())
                stage[share.uuid] = Load(memory_mib + share.memory_mib, core + share.core, containers + 1)
        for uuid, load in stage.items():
            peak[uuid] = Load(*map(max, load, peak[uuid])) if uuid in peak else load
    return peak


def placement_of(pod: objects.Pod) -> records.Placement:
    """The pod's placement, which is certain to cover each of its GPU containers."""
    if names.PLACEMENT not in pod.metadata.annotations:
        raise records.RecordError(
            f"the pod has no placement: the {names.SCHEDULER} scheduler did not bind it"
        )
    placement = records.decode(records.Placement, pod.metadata.annotations[names.PLACEMENT])
    for container in pod.gpu_containers:
        if not placement.containers.get(container):
            raise records.RecordError(f"the placement record has no share for container {container!r}")
    return placement
