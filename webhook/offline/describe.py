"""Describes an admission decision for people, as `gpuslice explain` prints it."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from gpuslice.api import names, records
from gpuslice.dra import device_requests
from gpuslice.text import spelling, units
from policies.api import schema
from policies.codec import printer
from webhook.model import pods
from webhook.mutate import admission
from webhook.parse import container_request, native_resources, pod_request, requested_amounts

_ARRANGEMENTS = {
    "together": "together, on no more cards than the largest container needs",
    "apart": "apart, sharing no card",
}


def describe(decision: admission.Decision, *, with_policy: bool) -> list[str]:
    """One aligned line for each container, then one for each choice that the pod made."""
    if decision.left_alone:
        return [decision.left_alone]
    rows = [(demand.member.label, _container(demand, decision.attachable)) for demand in decision.demands]
    if decision.intent:
        rows += _choices(decision.intent)
        if with_policy:
            rows.append(("policy", describe_policy(decision.policy)))
        rows.append(("scheduler", decision.scheduler or names.SCHEDULER))
    elif decision.policy.cpu_only_pods and decision.scheduler == names.SCHEDULER:
        rows += [("policy", f"{decision.policy.name} (cpuOnlyPods)"), ("scheduler", names.SCHEDULER)]
    width = max(len(label) for label, _ in rows)
    return [f"{label:{width}}  {text}" for label, text in rows]


def describe_requests(requests: Mapping[str, device_requests.Request]) -> list[str]:
    """For a ResourceClaim or a template."""

    def shares(request: device_requests.Request) -> str:
        core = requested_amounts.WHOLE_CARD if request.is_whole else request.core or 0
        percent = 0 if request.memory_mib else requested_amounts.WHOLE_CARD
        return _shares([records.Ask(request.memory_mib, percent, core, request.select)] * request.cards)

    return [f"request {spelling.quote(name)}  {shares(request)}" for name, request in requests.items()]


def describe_intent(intent: records.Intent) -> list[tuple[str, str]]:
    """The same rows for a pod that is admitted already."""
    rows = [(f"container {spelling.quote(name)}", _shares(asks)) for name, asks in intent.containers.items()]
    return [*rows, *_choices(intent)]


def _container(demand: pod_request.ContainerRequest, attachable: bool) -> str:
    if demand.served_elsewhere:
        nvidia = container_request.NVIDIA_PLUGIN.fullmatch(demand.served_elsewhere)
        return f"{demand.served_elsewhere} is left to " + ("NVIDIA's plugin" if nvidia else "its own plugin")
    if not demand.asks and attachable:
        return f"no GPU until one is attached ({names.VISIBLE_DEVICES}={names.DRIVER_ONLY})"
    if not demand.asks and not demand.reading and (others := list(_from_others(demand.member.container))):
        return f"no GPU from gpuslice; {'; '.join(others)}"
    if not demand.asks:
        return f"no GPU ({names.VISIBLE_DEVICES}={names.NO_DEVICES})"
    return _shares(demand.asks)


def _from_others(container: pods.Container) -> Iterator[str]:
    for claim in (container.resources and container.resources.claims) or ():
        yield f"the ResourceClaim {spelling.quote(claim.name)} is left to its DRA driver"
    for name in container.limits | container.requests:
        if "/" in name and names.PREFIX not in name and not native_resources.is_zero(container.amount(name)):
            only_requested = ", and Kubernetes needs it under limits too" * (name not in container.limits)
            yield f"{name} is left to the device plugin of {name.partition('/')[0]}{only_requested}"


def _shares(asks: Sequence[records.Ask]) -> str:
    cards = " + ".join(_cards(ask, count) for ask, count in collections.Counter(asks).items())
    return ", ".join(filter(None, (cards, _selector(asks[0].select))))


def _cards(ask: records.Ask, count: int) -> str:
    plural = count > 1
    if ask.memory_percent == ask.core == requested_amounts.WHOLE_CARD:
        return f"{count} whole card{'s' * plural}"
    memory = units.format_mib(ask.memory_mib) if ask.memory_mib else f"{ask.memory_percent}%"
    compute = f"{ask.core}% of compute" if ask.core else "no compute reserved"
    alone = ", shared with no other container" * ask.exclusive
    return f"{count} card{'s, each' * plural} with {memory} of memory and {compute}{alone}"


def _choices(intent: records.Intent) -> Iterator[tuple[str, str]]:
    if cards := _selector(intent.select):
        yield "cards", cards
    if intent.arrangement in _ARRANGEMENTS:
        yield "containers", _ARRANGEMENTS[intent.arrangement]
    if intent.strategy:
        yield "strategy", intent.strategy
    if intent.replicas != "any":
        yield "replicas", intent.replicas
    if intent.linked:
        yield "links", "the cards of each container must be joined by NVLink"


def _selector(selector: records.Selector) -> str:
    conditions = (
        ("model", selector.models),
        ("not model", selector.exclude_models),
        ("UUID", selector.uuids),
        ("not UUID", selector.exclude_uuids),
        ("at least", (units.format_mib(selector.min_memory_mib),) if selector.min_memory_mib else ()),
        ("at most", (units.format_mib(selector.max_memory_mib),) if selector.max_memory_mib else ()),
        ("level", (selector.level,) if selector.level else ()),
    )
    return ", ".join(f"{label} {' or '.join(values)}" for label, values in conditions if values)


def describe_policy(policy: schema.PlacementPolicy) -> str:
    if not policy.name:
        return "none matches"
    rules = (
        _selector(policy.require.selector),
        f"containers {policy.containers}" if policy.containers != "any" else "",
        f"replicas {policy.replicas}" if policy.replicas != "any" else "",
        f"strategy {policy.strategy}" if policy.strategy else "",
        *printer.fields(policy.defaults, "defaults."),
        *printer.fields(policy.limits, "limits."),
        *printer.fields(policy.quota, "quota."),
        f"evicts after {units.format_seconds(policy.grace)} over the share" * (policy.enforce == "evict"),
    )
    return f"{policy.name} ({'; '.join(filter(None, rules)) or 'no rules'})"
