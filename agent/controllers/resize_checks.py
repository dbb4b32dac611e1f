"""Says whether a running container could be given the size that is asked for. The extender decides."""

from collections.abc import Iterable, Sequence

from agent.model import allocations, limiters
from gpuslice.api import objects, records, usage_reports
from gpuslice.text import spelling, units

_SET_AT_START = (records.MPS, records.PRELOAD)  # their limits are variables of the container


def of(
    pods: Iterable[objects.Pod],
    containers: Sequence[limiters.GpuContainer],
    uses: Sequence[usage_reports.Use],
) -> tuple[usage_reports.ResizeCheck, ...]:
    requests = ((pod, pod.record(records.Resize)) for pod in pods)
    return tuple(
        usage_reports.ResizeCheck(pod.metadata.uid, request.id, _problem(pod, request, containers, uses))
        for pod, request in requests
        if request
    )


def _problem(
    pod: objects.Pod,
    request: records.Resize,
    containers: Sequence[limiters.GpuContainer],
    uses: Sequence[usage_reports.Use],
) -> str:
    key, name = (pod.metadata.uid, request.container), spelling.quote(request.container)
    found = next((its for its in containers if (its.grant.uid, its.container) == key), None)
    placement = allocations.placement(pod)
    if not (found and found.running and placement and (own := placement.containers.get(request.container))):
        return f"container {name} is not running with a share of its own"
    for level in _SET_AT_START:
        if level in (*found.grant.means, placement.level):
            return (
                f"container {name} is limited at level {level}, which cannot change the limit of a running "
                "container; change the request, and create the pod again"
            )
    measured = {use.uuid: use for use in uses if (use.uid, use.container) == key}
    for old, new in zip(own, request.applied_to(own), strict=True):
        if new.memory_mib >= old.memory_mib:
            continue
        if not (use := measured.get(old.uuid)):
            return f"what is in use of card {old.uuid} cannot be measured, so the share cannot shrink"
        attached_mib = use.granted_mib - old.memory_mib
        if use.used_mib > new.memory_mib + attached_mib:
            return (
                f"container {name} uses {units.format_mib(use.used_mib)} of card {old.uuid}, and would have "
                f"{units.format_mib(new.memory_mib + attached_mib)}; free memory in it first, or ask for more"
            )
    return ""
