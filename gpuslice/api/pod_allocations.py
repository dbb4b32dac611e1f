"""How much of each card a pod takes. The extender and the agent both count with these functions."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuslice.api import names, objects, records
from gpuslice.text import units

WHOLE_CORE = 100
ALL_CONTAINERS = 1024  # the most that a policy can allow on a card

Stages = tuple[tuple[str, ...], ...]


class CardAmount(NamedTuple):
    """An amount of one card."""

    memory_mib: int = 0
    core: int = 0
    containers: int = 0


class HostAmount(NamedTuple):
    """An amount of a node's own CPU and memory."""

    cpu_milli: int = 0
    memory_mib: int = 0


def host_amounts(quantities: Mapping[str, str]) -> HostAmount:
    return _host(quantities.get("cpu", "0"), quantities.get("memory", "0"))


@functools.lru_cache(maxsize=4096)
def _host(cpu: str, memory: str) -> HostAmount:
    try:
        return HostAmount(int(units.parse_quantity(cpu) * 1000), units.parse_quantity(memory) // units.MIB)
    except units.QuantityError:  # it only steers the choice among nodes that fit
        return HostAmount()


def extended_amounts(quantities: Mapping[str, str]) -> dict[str, int]:
    """Those of other device plugins' resources, such as a network card's."""
    foreign = (name for name in quantities if "/" in name and names.PREFIX not in name)
    return {name: amount for name in foreign if (amount := int(units.parse_quantity(quantities[name])))}


def extended_request(spec: objects.PodSpec) -> tuple[tuple[str, int], ...]:
    """It counts init containers as if they ran beside the others, which is never too little."""
    found: dict[str, int] = {}
    for container in spec.all_containers:
        for name, amount in extended_amounts(container.resources.limits).items():
            found[name] = found.get(name, 0) + amount
    return tuple(found.items())


def host_request(spec: objects.PodSpec) -> HostAmount:
    """What the running pod requests. Init containers are ignored, since this only ranks nodes."""
    sidecars = (container for container in spec.init_containers if container.restart_policy == "Always")
    amounts = [host_amounts(container.resources.requests) for container in (*sidecars, *spec.containers)]
    if pod_level := spec.resources.requests:  # replaces the containers' sum of each resource that it names
        own, summed = host_amounts(pod_level), HostAmount(*map(sum, zip(*amounts, strict=True)))
        cpu_milli = own.cpu_milli if "cpu" in pod_level else summed.cpu_milli
        amounts = [HostAmount(cpu_milli, own.memory_mib if "memory" in pod_level else summed.memory_mib)]
    if len(amounts) == 1 and not spec.overhead:
        return amounts[0]
    return HostAmount(*map(sum, zip(*amounts, host_amounts(spec.overhead), strict=True)))


def part_of_card(memory_mib: int, core: int, card_mib: int) -> float:
    """As queues and reports count a share: the larger of its two parts."""
    return min(max(memory_mib / max(card_mib, 1), core / WHOLE_CORE), 1)


def total(loads: Iterable[CardAmount]) -> CardAmount:
    return CardAmount(*map(sum, zip(*loads, strict=True)))


def stages(spec: objects.PodSpec) -> Stages:
    """The groups of GPU containers that run at the same time.

    A plain init container runs beside only the sidecars started before it. The last group is the
    pod in its running state: sidecars and app containers.
    """
    groups: list[tuple[str, ...]] = []
    sidecars: list[str] = []
    for container in spec.init_containers:
        if container.has_share and container.restart_policy == "Always":
            sidecars.append(container.name)
        elif container.has_share:
            groups.append((*sidecars, container.name))
    return (*groups, (*sidecars, *(container.name for container in spec.containers if container.has_share)))


def held(placement: records.Placement, groups: Stages) -> dict[str, CardAmount]:
    """For each card UUID, the most memory, compute and containers that any one stage needs."""
    peak: dict[str, CardAmount] = {}
    for group in groups:
        stage: dict[str, CardAmount] = {}
        for container in group:
            for share in placement.containers[container]:
                memory_mib, core, containers = stage.get(share.uuid, CardAmount())
                stage[share.uuid] = CardAmount(
                    memory_mib + share.memory_mib, core + share.core, containers + 1
                )
        for uuid, load in stage.items():
            peak[uuid] = CardAmount(*map(max, load, peak[uuid])) if uuid in peak else load
    for uuid in peak.keys() & placement.exclusive if placement.exclusive else ():
        peak[uuid] = peak[uuid]._replace(containers=ALL_CONTAINERS)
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
