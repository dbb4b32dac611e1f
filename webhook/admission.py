"""Decides what becomes of a new pod: fields -> totals -> asks -> intent -> patch.

Nothing that gpuslice wrote on the pod before is trusted, so a copied or restored pod is admitted afresh.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuslice import names, records, spelling
from policies import policyset, schema
from webhook import choices, native, patches, pods, refusals, totals

_DEFAULT_SCHEDULER = "default-scheduler"
_NVIDIA_PLUGIN_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)")


class Demand(NamedTuple):
    """What one container wants. Without a reading it wants nothing of gpuslice."""

    member: pods.Member
    reading: native.Reading | None = None
    asks: tuple[records.Ask, ...] = ()
    nvidia_resource: str | None = None  # set when NVIDIA's own plugin serves the container


class Decision(NamedTuple):
    demands: Sequence[Demand]
    intent: records.Intent | None  # None for a pod that asks for no GPU
    policy: schema.PlacementPolicy
    patch: list[patches.Operation]
    warnings: list[str]


def decide(pod: pods.Pod, namespace: str, policies: policyset.PolicySet) -> Decision:
    """Raises `Refusal` for a bad request, and never for a pod that asks for no GPU."""
    demands = [_demand(member) for member in pod.members()]
    asks = {demand.member.container.name: demand.asks for demand in demands if demand.asks}
    if not asks:
        return Decision(demands, None, policyset.NO_POLICY, list(_mutate(pod, demands, None)), [])
    _check_names(demands)
    intent = choices.to_intent(asks, pod.annotations)
    policy = policies.placement_for(namespace, pod.labels)
    _check_policy(intent, policy)
    return Decision(demands, intent, policy, list(_mutate(pod, demands, intent)), list(_warn(pod, demands)))


def _demand(member: pods.Member) -> Demand:
    nvidia_resource = _nvidia_resource(member.container)
    try:
        reading = native.read(member.container)
    except refusals.Refusal as refusal:
        raise refusals.Refusal(f"{member.label}: {refusal}") from None
    if not reading:
        return Demand(member, nvidia_resource=nvidia_resource)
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


def _check_policy(intent: records.Intent, policy: schema.PlacementPolicy) -> None:
    if {intent.arrangement, policy.containers} == {"together", "apart"}:
        raise refusals.Refusal(
            f"annotation {names.CONTAINERS}: {intent.arrangement!r} contradicts policy {policy.name!r}, "
            f"which keeps containers {policy.containers}; remove the annotation"
        )


def _mutate(
    pod: pods.Pod, demands: Sequence[Demand], intent: records.Intent | None
) -> Iterator[patches.Operation]:
    record = records.encode(intent) if intent else None
    yield from patches.annotations(pod, {names.INTENT: record, names.PLACEMENT: None})
    if intent:
        yield from patches.scheduler(pod, names.SCHEDULER)
    elif names.INTENT in pod.annotations and pod.spec.scheduler_name == names.SCHEDULER:
        # A copy of a GPU pod with the request taken out must not depend on our scheduler.
        yield from patches.scheduler(pod, _DEFAULT_SCHEDULER)
    for demand in demands:
        yield from _mutate_container(demand)


def _mutate_container(demand: Demand) -> Iterator[patches.Operation]:
    member = demand.member
    if demand.reading:
        yield from patches.resources(member, {**demand.reading.rewrites, names.SLOT: "1"})
        yield from patches.unset_devices(member)
        return
    yield from patches.resources(member, {names.SLOT: None})
    if demand.nvidia_resource:
        yield from patches.unset_devices(member, only_void=True)
    else:
        yield from patches.hide_cards(member)


def _warn(pod: pods.Pod, demands: Sequence[Demand]) -> Iterator[str]:
    if (scheduler := pod.spec.scheduler_name) not in (None, "", _DEFAULT_SCHEDULER, names.SCHEDULER):
        yield f"schedulerName {spelling.quote(scheduler)} is replaced: only {names.SCHEDULER} places shares"
    for demand in demands:
        if not demand.reading:
            continue
        yield from (f"{demand.member.label}: {warning}" for warning in demand.reading.warnings)
        env = demand.member.container.env or ()
        if any(each.name == names.VISIBLE_DEVICES and each.value != names.NO_DEVICES for each in env):
            yield f"{demand.member.label}: {names.VISIBLE_DEVICES} is removed, as gpuslice sets it"
