"""Gives a policy's default compute to a container that asks for a GPU and states none."""

from gpuslice.api import names
from webhook.dialects import declarations
from webhook.model import pods
from webhook.parse import annotation_values, container_request, native_resources, original_request, pod_level


def with_core(
    source: container_request.Source, container: pods.Container, whole: pod_level.Whole | None, core: int
) -> container_request.Source:
    """As if it had been written, so that a ResourceQuota counts it."""
    reading = source.reading
    # Without memory, the compute is stated or implied: a count of cards means whole ones.
    if not reading or reading.totals.core or not (reading.totals.memory_mib or reading.totals.memory_percent):
        return source
    if _states_core(source, container, whole):
        return source
    wanted = reading.totals._replace(core=core)
    reading = reading._replace(totals=wanted, rewrites={**reading.rewrites, names.CORE: str(core)})
    if source.translated and source.entry:
        source = source._replace(
            entry=original_request.Entry(native_resources.resources(wanted), source.entry.resources)
        )
    return source._replace(reading=reading)


def _states_core(
    source: container_request.Source, container: pods.Container, whole: pod_level.Whole | None
) -> bool:
    """Whether its 0 was written, in the container or in the request that it has a part of."""
    if native_resources.is_zero(container.limits.get(names.CORE, container.requests.get(names.CORE))):
        return True
    if source.dialect and source.entry and source.entry.resources:
        roles = source.dialect.fields
        return any(roles.get(name) is declarations.Role.CORE for name in source.entry.resources)
    if whole and container.name in whole.parts and (request := whole.annotations.get(names.REQUEST)):
        return annotation_values.states_core(request) or bool(whole.reading.totals.core)
    return False
