"""Reads what a pod asks for, in whatever way: fields -> totals -> asks -> intent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.api import names, records
from gpuslice.text import spelling
from policies.api import schema
from webhook import dialects
from webhook.model import pods, refusals
from webhook.parse import (
    card_selectors,
    container_request,
    dialect_defaults,
    native_resources,
    original_request,
    pod_level,
    policy_defaults,
    requested_amounts,
    typos,
)

_CHOICES = (*dialects.CHOICES, names.MODELS, names.EXCLUDE_MODELS, names.UUIDS, names.EXCLUDE_UUIDS)


class Demand(NamedTuple):
    """What one container wants. Without asks it wants nothing of gpuslice."""

    member: pods.Member
    reading: native_resources.Reading | None = None
    asks: tuple[records.Ask, ...] = ()
    served_elsewhere: str | None = None  # the resource, when another device plugin serves the container


class Request(NamedTuple):
    demands: Sequence[Demand]
    intent: records.Intent | None  # None for a pod that asks for no GPU
    annotations: Mapping[str, str | None]  # to set on the pod, or with None to remove
    warnings: Sequence[str]


def read(pod: pods.Pod, settings: schema.Settings, default_core: int | None = None) -> Request:
    """Raises `Refusal` for a bad request, and never for a pod that asks for no GPU."""
    spoken = dialects.spoken(settings)
    earlier = original_request.decode(pod.annotations.get(names.ASKED))
    whole = pod_level.read(pod, spoken, earlier) or pod_level.withdrawn(pod, earlier)
    warnings = (
        [
            f"annotation {container_request.listed(whole.reading.written)}: {each}"
            for each in whole.reading.warnings
        ]
        if whole
        else []
    )
    demands, speakers, entries = [], [], {}
    for member in pod.members():
        try:
            source = _source(member.container, spoken, earlier, whole)
            if default_core:
                source = policy_defaults.with_core(source, member.container, whole, default_core)
            demand = _demand(member, source)
        except refusals.Refusal as refusal:
            raise refusals.Refusal(f"{member.label}: {refusal}") from None
        demands.append(demand)
        warnings += (
            f"{member.label}: {each}"
            for each in (*source.warnings, *(source.reading.warnings if source.reading else ()))
        )
        if source.entry:
            entries[member.container.name] = source.entry
        if source.dialect and source.reading:
            speakers.append(
                dialect_defaults.Speaker(member, source.dialect, source.reading.written, demand.asks)
            )
    asks = {demand.member.container.name: demand.asks for demand in demands if demand.asks}
    warnings += typos.check_annotations(pod.annotations, spoken, asks=bool(asks))
    warnings += _warn_of_other_plugin(pod, demands, asks=bool(asks))
    if not asks:
        return Request(demands, None, {names.ASKED: None} if names.ASKED in pod.annotations else {}, warnings)
    _check_names(demands)
    warnings += _warn_of_split(pod, whole)
    intent = card_selectors.to_intent(
        asks, pod.annotations, [*(each.dialect for each in speakers), *spoken.dialects], warnings
    )
    if whole and whole.together and not intent.arrangement:
        intent = msgspec.structs.replace(intent, arrangement="together")
    if speakers:
        intent = dialect_defaults.apply(intent, speakers)
        warnings += dialect_defaults.warn(intent, speakers)
    record = original_request.encode(entries, whole.annotations if whole else {})
    return Request(demands, intent, {names.ASKED: record}, warnings)


def _source(
    container: pods.Container,
    spoken: dialects.Spoken,
    earlier: original_request.Record,
    whole: pod_level.Whole | None,
) -> container_request.Source:
    before = earlier.containers.get(container.name)
    own = container_request.read(container, spoken, before)
    if not whole:
        return own
    had_part = before is not None and not before.resources
    untouched = before is not None and had_part and original_request.holds(container, before.wrote)
    if container.name not in whole.parts:
        if untouched:  # the request has been edited, and now leaves it out
            return own._replace(reading=None, foreign=(*own.foreign, *native_resources.RESOURCES))
        beside = (f"its own request is in addition to {container_request.listed(whole.reading.written)}",)
        return own._replace(warnings=own.warnings + beside) if own.reading and whole.parts else own
    part = whole.parts[container.name]
    entry = original_request.Entry(native_resources.resources(part))
    if own.served_elsewhere:
        raise container_request.other_plugin(whole.reading.written, own.served_elsewhere)
    if own.reading and not untouched and not original_request.holds(container, entry.wrote):
        if own.dialect or not had_part:
            raise container_request.two_ways(own.reading.written, whole.reading.written)
        if earlier.annotations == whole.annotations:
            edited = (
                f"its edited resources win over its part of {container_request.listed(whole.reading.written)}"
            )
            return own._replace(entry=before, warnings=(*own.warnings, edited))
    reading = native_resources.Reading(part, whole.reading.written, {}, ())
    return own._replace(reading=reading, dialect=whole.dialect, entry=entry, translated=True)


def _demand(member: pods.Member, source: container_request.Source) -> Demand:
    reading = source.reading
    leaving: dict[str, str | None] = dict.fromkeys(source.foreign)
    if not reading:
        cleared = native_resources.Reading(requested_amounts.Totals(), {}, leaving, ()) if leaving else None
        return Demand(member, cleared, served_elsewhere=source.served_elsewhere)
    try:
        asks = requested_amounts.to_asks(reading.totals)
    except refusals.Refusal as refusal:
        raise container_request.explained(refusal, reading.written) from None
    if source.dialect and source.dialect.models:
        select = records.Selector(models=source.dialect.models)
        asks = tuple(msgspec.structs.replace(ask, select=select) for ask in asks)
    if source.translated:
        reading = reading._replace(rewrites=_to_native(member.container, reading.totals))
    if leaving:
        reading = reading._replace(rewrites={**leaving, **reading.rewrites})
    return Demand(member, reading, asks)


def _to_native(container: pods.Container, wanted: requested_amounts.Totals) -> dict[str, str | None]:
    resources = native_resources.resources(wanted)
    if original_request.holds(container, resources):
        return {}  # perhaps in the API server's spelling, which must stay
    rewrites = {name: resources.get(name) for name in native_resources.RESOURCES}
    if not wanted.core and native_resources.is_zero(container.limits.get(names.CORE)):
        del rewrites[names.CORE]  # a written 0 keeps a policy's default away, the next time too
    return rewrites


def _check_names(demands: Sequence[Demand]) -> None:
    """The records name containers, and the API server checks names only after admission."""
    seen = set()
    for demand in demands:
        name = demand.member.container.name
        if not name or name in seen:
            raise refusals.Refusal(
                f"{demand.member.label}: each container needs a name of its own; rename it"
            )
        seen.add(name)


def _warn_of_other_plugin(pod: pods.Pod, demands: Sequence[Demand], *, asks: bool) -> Iterator[str]:
    for demand in demands:
        if demand.served_elsewhere and (asks or any(key in pod.annotations for key in _CHOICES)):
            yield (
                f"{demand.member.label}: {demand.served_elsewhere} is left to its plugin, which ignores the "
                f"pod's choice of cards; ask with {names.CARDS}, or set takeOverNvidiaGpu"
            )


def _warn_of_split(pod: pods.Pod, whole: pod_level.Whole | None) -> Iterator[str]:
    split = pod.annotations.get(names.SPLIT, "").strip()
    if split and not (whole and names.SPLIT in whole.annotations):
        yield f"annotation {names.SPLIT}: {spelling.quote(split)} has no effect without {names.REQUEST}"
