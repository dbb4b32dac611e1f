"""Reads what a pod asks for, in whatever way: fields -> totals -> asks -> intent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.api import names, records
from gpuslice.text import spelling
from policies.api import schema
from webhook import (
    asked,
    choices,
    defaults,
    dialects,
    habits,
    native,
    pods,
    refusals,
    slips,
    sources,
    splitting,
    totals,
)

_CHOICES = (*dialects.CHOICES, names.MODELS, names.EXCLUDE_MODELS, names.UUIDS, names.EXCLUDE_UUIDS)


class Demand(NamedTuple):
    """What one container wants. Without asks it wants nothing of gpuslice."""

    member: pods.Member
    reading: native.Reading | None = None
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
    earlier = asked.decode(pod.annotations.get(names.ASKED))
    whole = splitting.read(pod, spoken, earlier) or splitting.withdrawn(pod, earlier)
    warnings = (
        [f"annotation {sources.listed(whole.reading.written)}: {each}" for each in whole.reading.warnings]
        if whole
        else []
    )
    demands, speakers, entries = [], [], {}
    for member in pod.members():
        try:
            source = _source(member.container, spoken, earlier, whole)
            if default_core:
                source = defaults.with_core(source, member.container, whole, default_core)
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
            speakers.append(habits.Speaker(member, source.dialect, source.reading.written, demand.asks))
    asks = {demand.member.container.name: demand.asks for demand in demands if demand.asks}
    warnings += slips.check_annotations(pod.annotations, spoken, asks=bool(asks))
    warnings += _warn_of_other_plugin(pod, demands, asks=bool(asks))
    if not asks:
        return Request(demands, None, {names.ASKED: None} if names.ASKED in pod.annotations else {}, warnings)
    _check_names(demands)
    warnings += _warn_of_split(pod, whole)
    intent = choices.to_intent(
        asks, pod.annotations, [*(each.dialect for each in speakers), *spoken.dialects], warnings
    )
    if whole and whole.together and not intent.arrangement:
        intent = msgspec.structs.replace(intent, arrangement="together")
    if speakers:
        intent = habits.apply(intent, speakers)
        warnings += habits.warn(intent, speakers)
    record = asked.encode(entries, whole.annotations if whole else {})
    return Request(demands, intent, {names.ASKED: record}, warnings)


def _source(
    container: pods.Container, spoken: dialects.Spoken, earlier: asked.Record, whole: splitting.Whole | None
) -> sources.Source:
    before = earlier.containers.get(container.name)
    own = sources.read(container, spoken, before)
    if not whole:
        return own
    had_part = before is not None and not before.resources
    untouched = before is not None and had_part and asked.holds(container, before.wrote)
    if container.name not in whole.parts:
        if untouched:  # the request has been edited, and now leaves it out
            return own._replace(reading=None, foreign=(*own.foreign, *native.RESOURCES))
        beside = (f"its own request is in addition to {sources.listed(whole.reading.written)}",)
        return own._replace(warnings=own.warnings + beside) if own.reading and whole.parts else own
    part = whole.parts[container.name]
    entry = asked.Entry(native.resources(part))
    if own.served_elsewhere:
        raise sources.other_plugin(whole.reading.written, own.served_elsewhere)
    if own.reading and not untouched and not asked.holds(container, entry.wrote):
        if own.dialect or not had_part:
            raise sources.two_ways(own.reading.written, whole.reading.written)
        if earlier.annotations == whole.annotations:
            edited = f"its edited resources win over its part of {sources.listed(whole.reading.written)}"
            return own._replace(entry=before, warnings=(*own.warnings, edited))
    reading = native.Reading(part, whole.reading.written, {}, ())
    return own._replace(reading=reading, dialect=whole.dialect, entry=entry, translated=True)


def _demand(member: pods.Member, source: sources.Source) -> Demand:
    reading = source.reading
    leaving: dict[str, str | None] = dict.fromkeys(source.foreign)
    if not reading:
        cleared = native.Reading(totals.Totals(), {}, leaving, ()) if leaving else None
        return Demand(member, cleared, served_elsewhere=source.served_elsewhere)
    try:
        asks = totals.to_asks(reading.totals)
    except refusals.Refusal as refusal:
        raise sources.explained(refusal, reading.written) from None
    if source.dialect and source.dialect.models:
        select = records.Selector(models=source.dialect.models)
        asks = tuple(msgspec.structs.replace(ask, select=select) for ask in asks)
    if source.translated:
        reading = reading._replace(rewrites=_to_native(member.container, reading.totals))
    if leaving:
        reading = reading._replace(rewrites={**leaving, **reading.rewrites})
    return Demand(member, reading, asks)


def _to_native(container: pods.Container, wanted: totals.Totals) -> dict[str, str | None]:
    resources = native.resources(wanted)
    if asked.holds(container, resources):
        return {}  # perhaps in the API server's spelling, which must stay
    rewrites = {name: resources.get(name) for name in native.RESOURCES}
    if not wanted.core and native.is_zero(container.limits.get(names.CORE)):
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


def _warn_of_split(pod: pods.Pod, whole: splitting.Whole | None) -> Iterator[str]:
    split = pod.annotations.get(names.SPLIT, "").strip()
    if split and not (whole and names.SPLIT in whole.annotations):
        yield f"annotation {names.SPLIT}: {spelling.quote(split)} has no effect without {names.REQUEST}"
