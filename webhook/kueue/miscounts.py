"""Warns when Kueue, under the rules that `gpuslice kueue-config` prints, counts other than a pod holds."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from gpuslice.api import names, records
from gpuslice.text import units
from policies.api import schema
from webhook.dialects import builtin
from webhook.kueue import transformations
from webhook.kueue.transformations import Amount, Rule
from webhook.model import pods
from webhook.mutate import admission
from webhook.parse import container_request, native_resources, pod_request, requested_amounts

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"

_Requests = Mapping[str, Fraction]


def queued_as(kind: str, workload: Mapping[str, Any]) -> str | None:
    """What Kueue reads because of the workload's own label: its `template`, or each `pod` once admitted."""
    if kind in ("Pod", "DaemonSet", "ReplicaSet", "ReplicationController"):
        return None
    found: Any = workload
    for key in (*(("spec", "jobTemplate") if kind == "CronJob" else ()), "metadata", "labels", QUEUE_LABEL):
        found = found.get(key) if isinstance(found, Mapping) else None
    return None if not found else "pod" if kind == "Deployment" else "template"


def warnings(
    pod: pods.Pod, decision: admission.Decision, settings: schema.Settings, queued: str | None = None
) -> list[str]:
    """`queued` is the answer of `queued_as` for the pod's workload."""
    if not (decision.intent and (queued or pod.labels.get(QUEUE_LABEL))):
        return []
    if queued == "template" and decision.scheduler == names.CLAIMS_SCHEDULER:
        return [f"Kueue counts no {names.MEMORY} or {names.CORE} for a ResourceClaim; request those instead"]
    rules = transformations.rules(settings)
    demands = decision.demands
    seen = [_requests(demand, rules, as_written=queued == "template") for demand in demands]
    found = [
        f"{demand.member.label}: Kueue also charges its {builtin.NVIDIA_GPU} to the quota of whole cards; "
        f"{_fix(demand, decision.policy)}"
        for demand, requests in zip(demands, seen, strict=True)
        if demand.asks and requests.get(builtin.NVIDIA_GPU) and builtin.NVIDIA_GPU not in rules
    ]
    phases = list(_phases(demands))
    counted = _count(_peak([_sum(seen[index] for index in phase) for phase in phases]), rules)
    held = [_held([ask for index in phase for ask in demands[index].asks]) for phase in phases]
    if _is_peak(counted, held, len(demands)):
        return found
    wrong = [
        f"{demand.member.label}: Kueue counts {_words(alone)} for "
        f"{container_request.listed(demand.reading.written)}, but it gets {_words(_held(demand.asks))}; "
        f"{_fix(demand, decision.policy)}"
        for demand, requests in zip(demands, seen, strict=True)
        if demand.reading and demand.asks
        if not _is_peak(alone := _count(requests, rules), [_held(demand.asks)], 1)
    ]
    return wrong or [
        f"Kueue counts {_words(counted)} for the pod, because it combines the containers' resources before "
        f"it converts them; request {names.MEMORY} and {names.CORE} in every container that uses a card"
    ]


def _requests(
    demand: pod_request.ContainerRequest, rules: Mapping[str, Rule], *, as_written: bool
) -> _Requests:
    container = demand.member.container
    rewrites = demand.reading.rewrites if demand.reading and not as_written else {}
    stated = {**container.limits, **container.requests, **rewrites}
    return {
        name: _quantity(str(text))
        for name, text in stated.items()
        if text is not None and (name in rules or name == builtin.NVIDIA_GPU)
    }


def _quantity(text: str) -> Fraction:
    try:
        return units.parse_quantity(text.strip())
    except units.QuantityError:  # in another plugin's resource, which the API server will refuse
        return Fraction()


def _phases(demands: Sequence[pod_request.ContainerRequest]) -> Iterator[list[int]]:
    """The sets of containers that run at the same time."""
    running: list[int] = []
    for index, demand in enumerate(demands):
        if demand.member.role == "init container":
            yield [*running, index]
        else:
            running.append(index)
    yield running


def _sum(parts: Iterable[_Requests]) -> _Requests:
    total: dict[str, Fraction] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total.get(name, 0) + value
    return total


def _peak(phases: Sequence[_Requests]) -> _Requests:
    return {name: max(phase.get(name, Fraction()) for phase in phases) for name in set().union(*phases)}


def _count(requests: _Requests, rules: Mapping[str, Rule]) -> Amount:
    total = Amount()
    for name in requests.keys() & rules.keys():
        each, multiply_by = rules[name]
        times = requests[name] * requests.get(multiply_by or "", 1)
        total = Amount(*(so_far + factor * times for so_far, factor in zip(total, each, strict=True)))
    return total


def _held(asks: Sequence[records.Ask]) -> Amount:
    mib, percent = sum(ask.memory_mib for ask in asks), sum(ask.memory_percent for ask in asks)
    return Amount(mib * units.MIB, percent, sum(ask.core for ask in asks))


def _is_peak(counted: Amount, phases: Sequence[Amount], containers: int) -> bool:
    """On cards of every size. Admission rounds each container up to a MiB, which is not worth a warning."""
    most = Amount(*(max(column) for column in zip(*phases, strict=True)))
    return (
        (counted.memory_percent, counted.core) == (most.memory_percent, most.core)
        and abs(Fraction(most.memory_bytes) - counted.memory_bytes) < containers * units.MIB
        and any(phase[:2] == most[:2] for phase in phases)  # or else the two kinds of memory peak apart
    )


def _words(amount: Amount) -> str:
    size = units.format_mib(math.ceil(Fraction(amount.memory_bytes, units.MIB)))
    parts = [size] * bool(amount.memory_bytes)
    parts += [f"{math.ceil(amount.memory_percent)}% of a card's memory"] * bool(amount.memory_percent)
    compute = f"{math.ceil(amount.core)}% of compute" if amount.core else "no compute"
    return f"{' plus '.join(parts) or 'no memory'} and {compute}"


def _fix(demand: pod_request.ContainerRequest, policy: schema.PlacementPolicy) -> str:
    size, percent, core = map(int, _held(demand.asks))
    totals = requested_amounts.Totals(size // units.MIB, percent, core)
    wanted = native_resources.resources(totals)
    if policy.defaults.core:
        wanted.setdefault(names.CORE, "0")  # or the default would come back
    cards = max(1, math.ceil(max(percent, core) / requested_amounts.WHOLE_CARD))
    fewer = "" if cards == len(demand.asks) else f"if {cards} card{'s' * (cards > 1)} will do, "
    return f"{fewer}put {container_request.listed(wanted)} in its limits instead"
