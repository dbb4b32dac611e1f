"""Reads a pod's request. Fields become amounts, amounts are split over cards, and that is the intent."""

import re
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
    claim_selectors,
    container_request,
    dialect_defaults,
    misplaced,
    native_resources,
    original_request,
    pod_level,
    policy_defaults,
    requested_amounts,
    typos,
)

_SELECTORS = (*dialects.CHOICES, *card_selectors.SELECTORS)
_MIG_MODEL = re.compile(r"\bmig\b|\b\d+g\.\d+gb\b", re.IGNORECASE)


class ContainerRequest(NamedTuple):
    """What one container requests."""

    member: pods.PodContainer
    reading: native_resources.Parsed | None = None
    asks: tuple[records.Ask, ...] = ()  # one for each card; empty if it requests nothing from gpuslice
    served_elsewhere: str | None = None  # the resource, when another device plugin serves the container


class Request(NamedTuple):
    demands: Sequence[ContainerRequest]
    intent: records.Intent | None  # None for a pod that requests no GPU
    annotations: Mapping[str, str | None]  # to set on the pod, or with None to remove
    warnings: Sequence[str]


def read(pod: pods.Pod, settings: schema.Settings, default_core: int | None = None) -> Request:
    """Raises `Refusal` for a bad request, and never for a pod that requests no GPU."""
    enabled = dialects.enabled(settings)
    earlier = original_request.decode(pod.annotations.get(names.ASKED))
    whole = pod_level.read(pod, enabled, earlier) or pod_level.cleared(pod, earlier)
    warnings: list[str] = []
    if whole:
        annotation = container_request.listed(whole.reading.written)
        warnings += (f"annotation {annotation}: {warning}" for warning in whole.reading.warnings)
    demands, translated, entries = [], [], {}
    for member in pod.members():
        try:
            source = _resolve(member.container, enabled, earlier, whole)
            if default_core:
                source = policy_defaults.with_core(source, member.container, whole, default_core)
            demand = _container_request(member, source)
        except refusals.Refusal as refusal:
            raise refusals.Refusal(f"{member.label}: {refusal}") from None
        demands.append(demand)
        found = (*source.warnings, *(source.reading.warnings if source.reading else ()))
        warnings += (f"{member.label}: {warning}" for warning in found)
        if source.entry:
            entries[member.container.name] = source.entry
        if source.dialect and source.reading:
            written = source.reading.written
            translated.append(dialect_defaults.Translated(member, source.dialect, written, demand.asks))
    asks = {demand.member.container.name: demand.asks for demand in demands if demand.asks}
    typos.check_amounts_in_annotations(
        pod, enabled, asks=bool(asks) or any(demand.served_elsewhere for demand in demands)
    )
    warnings += typos.check_annotations(pod.annotations, enabled, asks=bool(asks))
    warnings += misplaced.labels(pod)
    warnings += _warn_of_other_plugin(pod, demands, asks=bool(asks))
    if not asks:
        return Request(demands, None, {names.ASKED: None} if names.ASKED in pod.annotations else {}, warnings)
    _check_names(demands)
    warnings += _warn_of_split(pod, whole)
    own_first = [*(container.dialect for container in translated), *enabled.dialects]
    intent = card_selectors.to_intent(asks, pod.annotations, own_first, warnings)
    intent = claim_selectors.apply(intent, pod.annotations)
    _check_one_instance(demands, intent)
    if whole and whole.together and not intent.arrangement:
        intent = msgspec.structs.replace(intent, arrangement="together")
    if translated:
        intent = dialect_defaults.apply(intent, translated)
        warnings += dialect_defaults.warn(intent, translated)
    record = original_request.encode(entries, whole.annotations if whole else {})
    return Request(demands, intent, {names.ASKED: record}, warnings)


def _resolve(
    container: pods.Container,
    enabled: dialects.Enabled,
    earlier: original_request.Record,
    whole: pod_level.Request | None,
) -> container_request.Resolved:
    before = earlier.containers.get(container.name)
    own = container_request.read(container, enabled, before)
    if not whole:
        return own
    annotation = container_request.listed(whole.reading.written)
    had_part = before is not None and not before.resources
    untouched = before is not None and had_part and original_request.has_resources(container, before.wrote)
    if container.name not in whole.parts:
        if untouched:  # the request has been edited, and now leaves it out
            return own._replace(reading=None, foreign=(*own.foreign, *native_resources.RESOURCES))
        beside = (f"its own request is in addition to {annotation}",)
        return own._replace(warnings=own.warnings + beside) if own.reading and whole.parts else own
    part = whole.parts[container.name]
    entry = original_request.ContainerRecord(native_resources.resources(part))
    if own.served_elsewhere:
        raise container_request.other_plugin(whole.reading.written, own.served_elsewhere)
    if own.reading and not untouched and not original_request.has_resources(container, entry.wrote):
        if own.dialect or not had_part:
            raise container_request.two_ways(own.reading.written, whole.reading.written)
        if earlier.annotations == whole.annotations:
            edited = f"its resources were edited, so they apply instead of its part of {annotation}"
            return own._replace(entry=before, warnings=(*own.warnings, edited))
    reading = native_resources.Parsed(part, whole.reading.written, {}, ())
    return own._replace(reading=reading, dialect=whole.dialect, entry=entry, translated=True)


def _container_request(member: pods.PodContainer, source: container_request.Resolved) -> ContainerRequest:
    reading = source.reading
    leaving: dict[str, str | None] = dict.fromkeys(source.foreign)
    if not reading:
        cleared = native_resources.Parsed(requested_amounts.Totals(), {}, leaving, ()) if leaving else None
        return ContainerRequest(member, cleared, served_elsewhere=source.served_elsewhere)
    try:
        asks = requested_amounts.to_asks(reading.totals)
    except refusals.Refusal as refusal:
        raise container_request.explained(refusal, reading.written) from None
    if source.dialect and source.dialect.models:
        select = records.Selector(models=source.dialect.models)
        asks = tuple(msgspec.structs.replace(ask, select=select) for ask in asks)
    if source.dialect and source.dialect.all_compute_is_exclusive:
        whole = requested_amounts.WHOLE_CARD
        asks = tuple(
            msgspec.structs.replace(ask, exclusive=ask.core == whole != ask.memory_percent) for ask in asks
        )
    if source.translated:
        reading = reading._replace(rewrites=_to_native(member.container, reading.totals))
    if leaving:
        reading = reading._replace(rewrites={**leaving, **reading.rewrites})
    return ContainerRequest(member, reading, asks)


def _to_native(container: pods.Container, wanted: requested_amounts.Totals) -> dict[str, str | None]:
    resources = native_resources.resources(wanted)
    if original_request.has_resources(container, resources):
        return {}  # perhaps in the API server's spelling, which must stay
    rewrites = {name: resources.get(name) for name in native_resources.RESOURCES}
    if not wanted.core and native_resources.is_zero(container.limits.get(names.CORE)):
        del rewrites[names.CORE]  # a written 0 keeps a policy's default away, the next time too
    return rewrites


def _check_names(demands: Sequence[ContainerRequest]) -> None:
    """The records name containers, and the API server checks names only after admission."""
    seen = set()
    for demand in demands:
        name = demand.member.container.name
        if not name or name in seen:
            raise refusals.Refusal(
                f"{demand.member.label}: each container needs a name of its own; rename it"
            )
        seen.add(name)


def _check_one_instance(demands: Sequence[ContainerRequest], intent: records.Intent) -> None:
    for demand in (demand for demand in demands if len(demand.asks) > 1):
        for models in (intent.select.models, demand.asks[0].select.models):
            if models and all(_MIG_MODEL.search(model) for model in models):
                raise refusals.Refusal(
                    f"{demand.member.label} asks for {len(demand.asks)} of "
                    f"{spelling.quote(','.join(models))}, and a container can have only one MIG instance; "
                    "ask for one, of a larger profile"
                )


def _warn_of_other_plugin(pod: pods.Pod, demands: Sequence[ContainerRequest], *, asks: bool) -> Iterator[str]:
    for demand in demands:
        if demand.served_elsewhere and (asks or any(key in pod.annotations for key in _SELECTORS)):
            yield (
                f"{demand.member.label}: {demand.served_elsewhere} is served by another device plugin, which "
                f"ignores the pod's choice of cards; request {names.CARDS}, or ask your administrator to "
                "set takeOverNvidiaGpu"
            )


def _warn_of_split(pod: pods.Pod, whole: pod_level.Request | None) -> Iterator[str]:
    split = pod.annotations.get(names.SPLIT, "").strip()
    if split and not (whole and names.SPLIT in whole.annotations):
        yield f"annotation {names.SPLIT}: {spelling.quote(split)} has no effect without {names.REQUEST}"
