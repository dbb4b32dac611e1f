"""What a pod needs, in the form that placement works on: its intent, narrowed by its policy."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, TypeVar, get_args

import msgspec

from extender.framework import node_arrays
from gpuslice.api import attachments, names, objects, pod_allocations, reasons, records
from gpuslice.text import spelling
from policies.api import limits, policy_set, schema

_Amount = TypeVar("_Amount", int, node_arrays.Floats)

DEFAULT_STRATEGY: records.Strategy = "least-waste"
_TYPICAL_CARD_MIB = 24 * 1024  # only to order asks in MiB among those in percent
_NOTHING = records.Intent({})
_NO_LIMITS = schema.Limits()
_REPLICAS = get_args(records.Replicas)


class Unplaceable(Exception):
    """No node can take the pod, whatever is free on it."""

    code = "unplaceable"


class UnknownNamespace(Unplaceable):
    """The pod's policy depends on the labels of a namespace that the watch has not brought."""


class OverQuota(Unplaceable):
    """The pod must wait for others of its namespace to end."""

    code = "over_quota"

    def __init__(self, message: str, what: str = "") -> None:
        super().__init__(message)
        self.what = what  # `memory` or `core`


class OverLimit(Unplaceable):
    """The pod must wait for others of its queue to end."""

    code = reasons.Reason.QUEUE_LIMIT.code

    def __init__(self, message: str, what: str) -> None:
        super().__init__(message)
        self.what = what  # `cards`, `memory` or `core`


class Part(msgspec.Struct, frozen=True, cache_hash=True):
    """What one container asks of one card."""

    container: str
    position: int
    ask: records.Ask
    stages: tuple[int, ...]
    largest_card_mib: int = records.MAX_MIB  # on a larger card, its percent would be more than is allowed

    def capped(self, card_mib: int) -> "Part":
        if self.ask.memory_mib or card_mib >= self.largest_card_mib:
            return self
        return msgspec.structs.replace(self, largest_card_mib=card_mib)


class Demand(msgspec.Struct, frozen=True, cache_hash=True):
    """Equal demands get equal answers. `parts` is in the order of placing: lasting and large first."""

    parts: tuple[Part, ...]
    stages: pod_allocations.Stages
    selectors: tuple[records.Selector, ...] = ()
    arrangement: records.Arrangement = "any"
    strategy: records.Strategy = DEFAULT_STRATEGY
    policy: str = ""
    host: pod_allocations.HostAmount = pod_allocations.HostAmount()
    namespace: str = ""  # given only where cards are kept to one namespace
    linked: bool = False  # the cards of each container must be joined by NVLink
    # What the cluster's state rules out. These stand apart from `selectors`, to have reasons of their own.
    within_limit: records.Selector | None = None
    not_kept: records.Selector | None = None
    within_core_quota: records.Selector | None = None
    no_replica: records.Selector | None = None
    replica_cards: tuple[str, ...] = ()  # those that it would rather not share, once for each replica there

    @property
    def asks_by_stage(self) -> list[list[records.Ask]]:
        return [[part.ask for part in self.parts if n in part.stages] for n in range(len(self.stages))]

    @property
    def narrowing(self) -> list[records.Selector]:
        every = (self.within_limit, self.not_kept, self.within_core_quota, self.no_replica)
        return [selector for selector in every if selector]

    @property
    def running_asks(self) -> list[records.Ask]:
        """Those of the running pod; of its init containers, if only they ask."""
        last = len(self.stages) - 1
        return [part.ask for part in self.parts if last in part.stages] or [part.ask for part in self.parts]

    @property
    def names_cards(self) -> bool:
        selectors = (*self.selectors, *self.narrowing, *(part.ask.select for part in self.parts))
        return bool(self.replica_cards) or any(
            selector.uuids or selector.exclude_uuids for selector in selectors
        )

    @property
    def level(self) -> str:
        """The level of enforcement that its cards must have."""
        return next((selector.level for selector in reversed(self.selectors) if selector.level), "")

    @property
    def width(self) -> int:
        """The number of cards of the widest container."""
        return max((part.position + 1 for part in self.parts), default=0)

    @property
    def max_cards(self) -> int:
        return self.width if self.arrangement == "together" else len(self.parts)

    def may_use(self, kind: node_arrays.Kind) -> bool:
        """Whether one of its parts would fit an empty card of this kind."""
        return all(map(kind.suits, self.selectors)) and any(
            kind.suits(part.ask.select) and part.ask.memory_mib <= kind.size_mib for part in self.parts
        )

    def for_feasibility(self) -> "Demand":
        """The strategy only chooses among fits, so the quickest will do to learn whether there is one."""
        return msgspec.structs.replace(self, strategy="binpack")

    def must_differ(self, one: Part, other: Part) -> bool:
        """Whether two parts may not share a card."""
        if one.container == other.container:
            return True
        return self.arrangement == "apart" and not set(one.stages).isdisjoint(other.stages)


class Request(NamedTuple):
    """A pod whose policy has been resolved. Decisions take this value, and look no policy up themselves."""

    pod: objects.Pod
    demand: Demand
    policy: schema.PlacementPolicy
    policies: policy_set.PolicySet  # those that were in force
    queue: schema.Queue = policy_set.NO_QUEUE
    replicas: records.Replicas = "any"


def takes_whole_card(memory: _Amount, core: int, card_memory: _Amount) -> bool | node_arrays.Flags:
    """All of its memory and compute. Such a share stays whole even where a policy overcommits the card."""
    return core >= pod_allocations.WHOLE_CORE and memory >= card_memory


def is_whole(ask: records.Ask) -> bool:
    """Whether it takes a whole card, whatever the card's size."""
    return bool(takes_whole_card(ask.memory_percent, ask.core, 100))


def memory_on(asks: Iterable[records.Ask], card_mib: int) -> int:
    """What the asks come to on cards of one size."""
    return sum(ask.memory_mib or max(card_mib * ask.memory_percent // 100, 1) for ask in asks)


def parts_of(intent: records.Intent, stages: pod_allocations.Stages) -> tuple[Part, ...]:
    def rank(part: Part) -> tuple[bool, float, int]:
        ask = part.ask
        size = max(ask.memory_mib / _TYPICAL_CARD_MIB, ask.memory_percent / 100, ask.core / 100)
        return len(stages) - 1 not in part.stages, -size, -ask.core

    def usable(ask: records.Ask, count: int) -> records.Ask:
        """A process can use one MIG instance and no card beside it, and none can be attached."""
        if count == 1 and not intent.attach:
            return ask
        select = msgspec.structs.replace(ask.select, exclude_models=(*ask.select.exclude_models, records.MIG))
        return msgspec.structs.replace(ask, select=select)

    parts = (
        Part(
            container,
            position,
            usable(ask, len(asks)),
            tuple(n for n, stage in enumerate(stages) if container in stage),
        )
        for container, asks in intent.containers.items()
        for position, ask in enumerate(asks)
    )
    return tuple(sorted(parts, key=rank))


def of(pod: objects.Pod, policies: policy_set.PolicySet) -> Demand:
    return resolve(pod, policies).demand


def resolve(pod: objects.Pod, policies: policy_set.PolicySet) -> Request:
    """Raises `Unplaceable`. A pod without a GPU has no parts; it comes here under `cpuOnlyPods`."""
    metadata = pod.metadata
    try:
        policy = policies.placement_for(metadata.namespace, attachments.policy_labels(pod))
        queue = policies.queue_for(metadata.namespace)
    except policy_set.UnknownNamespace as error:  # a guess would let the pod escape its policy
        raise UnknownNamespace(
            f"the pod's policy depends on the labels of namespace {metadata.namespace}, "
            "which has not been found"
        ) from error
    stages = pod_allocations.stages(pod.spec)
    intent, parts = _read(metadata.annotations.get(names.INTENT), stages) if any(stages) else (_NOTHING, ())
    arrangement = policy.containers if policy.containers != "any" else intent.arrangement or "any"
    if intent.arrangement not in (None, "any", arrangement):
        raise Unplaceable(
            f"the pod wants its containers {intent.arrangement}, but policy {policy.name!r} keeps them "
            f"{arrangement}; remove {names.CONTAINERS} or change the policy"
        )
    required = policy.require.selector
    if policy.require.level:
        required = msgspec.structs.replace(required, level=_level_for(intent, policy))
    demand = Demand(
        parts=parts if policy.limits == _NO_LIMITS else _limited(parts, intent, policy),
        stages=stages,
        selectors=(intent.select, required),
        arrangement=arrangement,
        strategy=policy.strategy or intent.strategy or DEFAULT_STRATEGY,
        policy=policy.name,
        host=pod_allocations.host_request(pod.spec),
        namespace=metadata.namespace if policies.keeps_namespaces_apart else "",
        linked=intent.linked,
    )
    replicas = max(intent.replicas, policy.replicas, key=_REPLICAS.index)
    return Request(pod, demand, policy, policies, queue, replicas)


def _level_for(intent: records.Intent, policy: schema.PlacementPolicy) -> str:
    level = policy.require.level or ""
    if intent.attach and level in (records.MPS, records.PRELOAD):
        raise Unplaceable(
            f"policy {policy.name!r} requires level {level}, which a running container cannot be given"
        )
    if level == records.MPS:
        _check_mps_can_limit(intent, policy)
    return records.DRIVER if intent.attach and level == records.HARD else level


def _check_mps_can_limit(intent: records.Intent, policy: schema.PlacementPolicy) -> None:
    for container, asks in intent.containers.items():
        if len(asks) > 1 and not all(map(is_whole, asks)):
            raise Unplaceable(
                f"policy {policy.name!r} requires level mps, and MPS cannot cap container "
                f"{spelling.quote(container)} on {len(asks)} cards; ask for one card, or for whole cards"
            )


def _limited(
    parts: tuple[Part, ...], intent: records.Intent, policy: schema.PlacementPolicy
) -> tuple[Part, ...]:
    """Admission cannot know what a percent comes to, and the pod may be older than the limit."""
    largest_card_mib = {}
    for container, asks in intent.containers.items():
        if problem := limits.excess(asks, policy):
            raise Unplaceable(f"container {spelling.quote(container)} {problem}")
        if policy.limits.memory is not None and (percent := sum(ask.memory_percent for ask in asks)):
            left = policy.limits.memory - sum(ask.memory_mib for ask in asks)
            largest_card_mib[container] = left * 100 // percent
    return tuple(part.capped(largest_card_mib.get(part.container, records.MAX_MIB)) for part in parts)


@functools.lru_cache(maxsize=4096)
def _read(text: str | None, stages: pod_allocations.Stages) -> tuple[records.Intent, tuple[Part, ...]]:
    fix = "create the pod again while the gpuslice webhook runs"
    if text is None:
        raise Unplaceable(f"the pod has no {names.INTENT} annotation; {fix}")
    try:
        intent = records.decode(records.Intent, text)
    except records.RecordError as error:
        raise Unplaceable(f"{error}; {fix}") from error
    if set(intent.containers) != {container for stage in stages for container in stage}:
        raise Unplaceable(f"the intent record does not name the containers that have a {names.SLOT}; {fix}")
    return intent, parts_of(intent, stages)
