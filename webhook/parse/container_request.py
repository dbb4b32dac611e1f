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


class Source(NamedTuple):
    """What a container asks for, and how."""

    reading: native_resources.Reading | None = None  # None if it asks for no GPU
    dialect: declarations.Dialect | None = None
    entry: original_request.Entry | None = None  # what to remember of it
    translated: bool = False  # the reading has to be written as native resources
    foreign: tuple[str, ...] = ()  # the resources that must leave the container
    served_elsewhere: str | None = None
    warnings: tuple[str, ...] = ()


NOTHING = Source()


def read(
    container: pods.Container, spoken: dialects.Spoken, earlier: original_request.Entry | None
) -> Source:
    present = [
        name
        for name in container.limits | container.requests
        if "/" in name and name not in names.NODE_RESOURCES
    ]
    if not present:
        return NOTHING
    others = [name for name in present if not typos.meant_for_us(name)]
    source = _foreign(container, others, spoken) if others else NOTHING
    if earlier and earlier.resources and original_request.holds(container, earlier.wrote):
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
        edited = (
            f"its edited resources win over {listed(earlier.resources)}, whose defaults and variables go too"
        )
        return source._replace(reading=own, warnings=(*source.warnings, edited))
    return source._replace(reading=own)


def listed(written: Mapping[str, str]) -> str:
    return ", ".join(f"{name}: {text:.80}" for name, text in written.items())


def two_ways(one: Mapping[str, str], other: Mapping[str, str]) -> refusals.Refusal:
    return refusals.Refusal(
        f"({listed(one)}) and ({listed(other)}) are two ways of asking; keep one of the two"
    )


def other_plugin(written: Mapping[str, str], resource: str) -> refusals.Refusal:
    return refusals.Refusal(
        f"beside {listed(written)}, it asks another device plugin for {spelling.quote(resource)}; "
        "keep one of the two"
    )


def _restored(resources: Mapping[str, str], spoken: dialects.Spoken) -> Source:
    """Nothing if the original no longer reads, as after a change of settings: the native resources stand."""
    original = pods.Container(resources=pods.Resources(limits=dict(resources)))
    try:
        return _foreign(original, list(resources), spoken)
    except refusals.Refusal:
        return NOTHING


def _foreign(container: pods.Container, present: list[str], spoken: dialects.Spoken) -> Source:
    # A tool that is spoken here claims all its fields, also the count that it shares with NVIDIA's plugin.
    used = [spoken.by_resource[name] for name in present if name in spoken.by_resource]
    used.sort(key=lambda dialect: -len(dialect.fields))
    groups: dict[str, tuple[declarations.Dialect, dict[str, str]]] = {}
    elsewhere = []
    for name in present:
        if dialect := next((each for each in used if name in each.fields), None):
            groups.setdefault(dialect.name, (dialect, {}))[1][name] = native_resources.stated(container, name)
        elif not native_resources.is_zero(container.limits.get(name, container.requests.get(name))):
            if name not in spoken.switched_off:
                typos.check_resource(name, spoken)
            if name in container.limits and (name in spoken.switched_off or NVIDIA_PLUGIN.fullmatch(name)):
                elsewhere.append(name)
    if switched_off := spoken.switched_off.intersection(elsewhere):
        groups.pop(builtin.NVIDIA_GPU, None)  # it is that tool's count, and not for taking over
        elsewhere = sorted(switched_off)
    source = Source(
        foreign=tuple(name for _, written in groups.values() for name in written),
        served_elsewhere=next(iter(elsewhere), None),
    )
    for dialect, written in groups.values():
        source = _with_reading(source, dialect, written)
    if source.reading:
        _check_leftovers(container, present, source)
    return source


def _check_leftovers(container: pods.Container, present: list[str], source: Source) -> None:
    """No node serves the tool's other GPU resources once it is gone, so the pod would wait for ever."""
    prefixes = {name.partition("/")[0] for name in source.foreign}
    for name in present:
        prefix, _, word = name.partition("/")
        quantity = container.limits.get(name, container.requests.get(name))
        if (
            prefix in prefixes
            and "gpu" in word
            and name not in source.foreign
            and not native_resources.is_zero(quantity)
        ):
            raise refusals.Refusal(
                f"{spelling.quote(name)}: {quantity} has no meaning in gpuslice; remove it"
            )


def _with_reading(source: Source, dialect: declarations.Dialect, written: dict[str, str]) -> Source:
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
    entry = original_request.Entry(native_resources.resources(reading.totals), written)
    return source._replace(reading=reading, dialect=dialect, entry=entry, translated=True)


def explained(refusal: refusals.Refusal, written: Mapping[str, str]) -> refusals.Refusal:
    """Adds the fields to a refusal that does not begin with one."""
    return (
        refusal
        if str(refusal).startswith(tuple(written))
        else refusals.Refusal(f"{listed(written)}: {refusal}")
    )
