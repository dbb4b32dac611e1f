"""Reads what a pod asks for, in whatever way: fields -> totals -> asks -> intent."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice import records
from policies import schema
from webhook import choices, native, pods, refusals, totals

_NVIDIA_PLUGIN_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)")


class Demand(NamedTuple):
    """What one container wants. Without a reading it wants nothing of gpuslice."""

    member: pods.Member
    reading: native.Reading | None = None
    asks: tuple[records.Ask, ...] = ()
    served_elsewhere: str | None = None  # the resource, when another device plugin serves the container


class Request(NamedTuple):
    demands: Sequence[Demand]
    intent: records.Intent | None  # None for a pod that asks for no GPU
    annotations: Mapping[str, str | None]  # to set on the pod, or with None to remove
    warnings: Sequence[str]


def read(pod: pods.Pod, settings: schema.Settings) -> Request:
    """Raises `Refusal` for a bad request, and never for a pod that asks for no GPU."""
    demands = [_demand(member) for member in pod.members()]
    asks = {demand.member.container.name: demand.asks for demand in demands if demand.asks}
    if not asks:
        return Request(demands, None, {}, [])
    _check_names(demands)
    return Request(demands, choices.to_intent(asks, pod.annotations), {}, list(_warn(demands)))


def _demand(member: pods.Member) -> Demand:
    nvidia_resource = _nvidia_resource(member.container)
    try:
        reading = native.read(member.container)
    except refusals.Refusal as refusal:
        raise refusals.Refusal(f"{member.label}: {refusal}") from None
    if not reading:
        return Demand(member, served_elsewhere=nvidia_resource)
    try:
        if nvidia_resource:
            raise refusals.Refusal(f"it also asks NVIDIA's plugin for {nvidia_resource}; keep one of the two")
        return Demand(member, reading, totals.to_asks(reading.totals))
    except refusals.Refusal as refusal:
        written = ", ".join(f"{name}: {text}" for name, text in reading.written.items())
        raise refusals.Refusal(f"{member.label} ({written}): {refusal}") from None


def _nvidia_resource(container: pods.Container) -> str | None:
    for name, quantity in container.limits.items():
        if _NVIDIA_PLUGIN_RESOURCE.match(name) and not native.is_zero(quantity):
            return name
    return None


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


def _warn(demands: Sequence[Demand]) -> Iterator[str]:
    for demand in demands:
        if demand.reading:
            yield from (f"{demand.member.label}: {warning}" for warning in demand.reading.warnings)
