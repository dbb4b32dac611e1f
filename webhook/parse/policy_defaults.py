"""Gives a policy's default compute to a container that requests memory but no compute."""

from gpuslice.api import names
from webhook.dialects import declarations
from webhook.model import pods
from webhook.parse import annotation_values, container_request, native_resources, original_request, pod_level


def with_core(
    source: container_request.Resolved, container: pods.Container, whole: pod_level.Request | None, core: int
) -> container_request.Resolved:
    """The default is written into the container's resources, so that a ResourceQuota counts it."""
    reading = source.reading
    # Without memory, the compute is stated or implied: a count of cards means whole ones.
    if not reading or reading.totals.core or not (reading.totals.memory_mib or reading.totals.memory_percent):
        return source
    if _states_core(source, container, whole):
        return source
    wanted = reading.totals._replace(core=core)
    reading = reading._replace(totals=wanted, rewrites={**reading.rewrites, names.CORE: str(core)})
    if source.translated and source.entry:
        wrote = native_resources.resources(wanted)
        source = source._replace(entry=original_request.ContainerRecord(wrote, source.entry.resources))
    return source._replace(reading=reading)


def _states_core(
    source: container_request.Resolved, container: pods.Container, whole: pod_level.Request | None
) -> bool:
    """Whether the user wrote a compute of 0, in the container or in the pod-level request."""
    if native_resources.is_zero(container.amount(names.CORE)):
        return True
    if source.dialect and source.entry and source.entry.resources:
        roles = source.dialect.fields
        return any(roles.get(name) is declarations.Role.CORE for name in source.entry.resources)
    if whole and container.name in whole.parts and (request := whole.annotations.get(names.REQUEST)):
        return annotation_values.states_core(request) or bool(whole.reading.totals.core)
    return False
