"""Reads one container's resources, in whichever dialect they are."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.api import names
from gpuslice.text import spelling
from webhook import dialects
from webhook.dialects import builtin, declarations
from webhook.model import pods, refusals
from webhook.parse import dialect_reader, native_resources, original_request, typos

NVIDIA_PLUGIN = re.compile(r"nvidia\.com/(gpu|gpu[.-].*|mig-.*)")
_ROLES = {  # by what is left of a name without its `gpu`
    "": declarations.Role.CARDS,
    **dict.fromkeys(("core", "cores"), declarations.Role.CORE),
    **dict.fromkeys(("mem", "memory"), declarations.Role.MEMORY),
}


class Resolved(NamedTuple):
    """What a container requests, and in which dialect."""

    reading: native_resources.Parsed | None = None  # None if it requests no GPU
    dialect: declarations.Dialect | None = None
    entry: original_request.ContainerRecord | None = None  # what to store in the original request
    translated: bool = False  # the request must be written as gpuslice's own resources
    foreign: tuple[str, ...] = ()  # other tools' resources, which are removed from the container
    served_elsewhere: str | None = None
    warnings: tuple[str, ...] = ()


NOTHING = Resolved()


def read(
    container: pods.Container, spoken: dialects.Enabled, earlier: original_request.ContainerRecord | None
) -> Resolved:
    resources = container.limits | container.requests
    for name in resources.keys() & spoken.by_annotation.keys():
        problem = "is an annotation, not a resource; put it under the pod's metadata.annotations"
        raise refusals.Refusal(f"{name}: {resources[name]!s:.80} {problem}")
    present = [name for name in resources if "/" in name and name not in names.NODE_RESOURCES]
    if not present:
        return NOTHING
    others = [name for name in present if not typos.meant_for_us(name)]
    source = _foreign(container, others, spoken) if others else NOTHING
    if earlier and earlier.resources and original_request.has_resources(container, earlier.wrote):
        native_resources.read(container)  # for its refusal of misspelt names
        restored = source if source.reading else _restored(earlier.resources, spoken)
        if restored.reading and not source.served_elsewhere:
            return restored._replace(foreign=source.foreign)
    own = native_resources.read(container)
    if not own:
        return source
    if source.reading:
        raise two_ways(own.written, source.reading.written)
    if source.served_elsewhere:
        raise other_plugin(own.written, source.served_elsewhere)
    if earlier and earlier.resources:
        edited = f"its resources were edited, so {listed(earlier.resources)} and its defaults no longer apply"
        return source._replace(reading=own, warnings=(*source.warnings, edited))
    return source._replace(reading=own)


def listed(written: Mapping[str, str]) -> str:
    return ", ".join(f"{name}: {text:.80}" for name, text in written.items())


def two_ways(one: Mapping[str, str], other: Mapping[str, str]) -> refusals.Refusal:
    return refusals.Refusal(f"({listed(one)}) and ({listed(other)}) request a GPU in two ways; keep one")


def other_plugin(written: Mapping[str, str], resource: str) -> refusals.Refusal:
    theirs = f"{spelling.quote(resource)} from another device plugin"
    return refusals.Refusal(f"it requests both {listed(written)} from gpuslice and {theirs}; keep one")


def _restored(resources: Mapping[str, str], enabled: dialects.Enabled) -> Resolved:
    """Reads the original request again. If new settings refuse it, the translated resources apply."""
    original = pods.Container(resources=pods.Resources(limits=dict(resources)))
    try:
        return _foreign(original, list(resources), enabled)
    except refusals.Refusal:
        return NOTHING


def _foreign(container: pods.Container, present: list[str], enabled: dialects.Enabled) -> Resolved:
    # A dialect that is in use takes all its fields, also the count that it shares with NVIDIA's plugin.
    used = list(filter(None, map(enabled.dialect_of, present)))
    used.sort(key=lambda dialect: -len(dialect.fields))
    groups: dict[str, tuple[declarations.Dialect, dict[str, str]]] = {}
    elsewhere = []
    for name in present:
        if dialect := next((candidate for candidate in used if name in candidate.fields), None):
            groups.setdefault(dialect.name, (dialect, {}))[1][name] = native_resources.stated(container, name)
        elif not native_resources.is_zero(container.amount(name)):
            if name not in enabled.switched_off:
                typos.check_resource(name, enabled)
            if name in container.limits and (name in enabled.switched_off or NVIDIA_PLUGIN.fullmatch(name)):
                elsewhere.append(name)
    if switched_off := enabled.switched_off.intersection(elsewhere):
        groups.pop(builtin.NVIDIA_GPU, None)  # it is that tool's count, and not for taking over
        elsewhere = sorted(switched_off)
    source = Resolved(
        foreign=tuple(name for _, written in groups.values() for name in written),
        served_elsewhere=next(iter(elsewhere), None),
    )
    for dialect, written in groups.values():
        source = _with_reading(source, dialect, written)
    if source.reading:
        _check_leftovers(container, present, source)
    return source


def _check_leftovers(container: pods.Container, present: list[str], source: Resolved) -> None:
    """No node serves the tool's other GPU resources once it is gone, so the pod would wait for ever."""
    prefixes = {name.partition("/")[0] for name in source.foreign}
    for name in present:
        prefix, _, word = name.partition("/")
        left_over = prefix in prefixes and re.search("gpu|core|mem", word) and name not in source.foreign
        if left_over and not native_resources.is_zero(amount := container.amount(name)):
            role = _ROLES.get(re.sub("v?gpu|[-._]", "", word))
            meant = source.dialect.field_for(role) if source.dialect and role else None
            fix = (
                f"write {meant}: {amount}, or have your administrator set resourceNames"
                if meant
                else "remove it"
            )
            raise refusals.Refusal(f"{spelling.quote(name)}: {amount} has no meaning in gpuslice; {fix}")


def _with_reading(source: Resolved, dialect: declarations.Dialect, written: dict[str, str]) -> Resolved:
    try:
        reading = dialect_reader.read(dialect, written)
    except refusals.Refusal as refusal:
        raise explained(refusal, written) from None
    if not any(reading.totals):
        return source._replace(warnings=source.warnings + reading.warnings)
    if source.reading:
        raise two_ways(source.reading.written, written)
    if source.served_elsewhere:
        raise other_plugin(written, source.served_elsewhere)
    entry = original_request.ContainerRecord(native_resources.resources(reading.totals), written)
    return source._replace(reading=reading, dialect=dialect, entry=entry, translated=True)


def explained(refusal: refusals.Refusal, written: Mapping[str, str]) -> refusals.Refusal:
    """Adds the fields to a refusal that does not begin with one."""
    named = str(refusal).startswith(tuple(written))
    return refusal if named else refusals.Refusal(f"{listed(written)}: {refusal}")
