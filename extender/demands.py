"""What a pod needs, in the form that placement works on: its intent, narrowed by its policy."""

import msgspec

from gpuslice import holdings, names, objects, records
from policies import policyset

DEFAULT_STRATEGY: records.Strategy = "binpack"
_TYPICAL_CARD_MIB = 24 * 1024  # only to order asks in MiB among those in percent


class Unplaceable(Exception):
    """No node can take the pod, whatever is free on it."""


class Part(msgspec.Struct, frozen=True, cache_hash=True):
    """One ask of one container."""

    container: str
    position: int
    ask: records.Ask
    stages: tuple[int, ...]


class Demand(msgspec.Struct, frozen=True, cache_hash=True):
    """Equal demands get equal answers. `parts` is in the order of placing: lasting and large first."""

    parts: tuple[Part, ...]
    stages: holdings.Stages
    selectors: tuple[records.Selector, ...] = ()
    arrangement: records.Arrangement = "any"
    strategy: records.Strategy = DEFAULT_STRATEGY
    policy: str = ""

    @property
    def width(self) -> int:
        """The number of cards of the widest container."""
        return max((part.position + 1 for part in self.parts), default=0)

    @property
    def max_cards(self) -> int:
        return self.width if self.arrangement == "together" else len(self.parts)

    def must_differ(self, one: Part, other: Part) -> bool:
        """Whether two parts may not share a card."""
        if one.container == other.container:
            return True
        return self.arrangement == "apart" and not set(one.stages).isdisjoint(other.stages)


def parts_of(intent: records.Intent, stages: holdings.Stages) -> tuple[Part, ...]:
    def rank(part: Part) -> tuple[bool, float, int]:
        ask = part.ask
        size = max(ask.memory_mib / _TYPICAL_CARD_MIB, ask.memory_percent / 100, ask.core / 100)
        return len(stages) - 1 not in part.stages, -size, -ask.core

    parts = (
        Part(container, position, ask, tuple(n for n, stage in enumerate(stages) if container in stage))
        for container, asks in intent.containers.items()
        for position, ask in enumerate(asks)
    )
    return tuple(sorted(parts, key=rank))


def of(pod: objects.Pod, policies: policyset.PolicySet) -> Demand:
    intent = _intent(pod)
    policy = policies.placement_for(pod.metadata.namespace, pod.metadata.labels)
    arrangement = policy.containers if policy.containers != "any" else intent.arrangement or "any"
    if intent.arrangement not in (None, "any", arrangement):
        raise Unplaceable(
            f"the pod wants its containers {intent.arrangement}, but policy {policy.name!r} keeps them "
            f"{arrangement}; remove {names.CONTAINERS} or change the policy"
        )
    stages = holdings.stages(pod.spec)
    return Demand(
        parts=parts_of(intent, stages),
        stages=stages,
        selectors=(intent.select, policy.require.selector),
        arrangement=arrangement,
        strategy=policy.strategy or intent.strategy or DEFAULT_STRATEGY,
        policy=policy.name,
    )


def _intent(pod: objects.Pod) -> records.Intent:
    fix = "create the pod again while the gpuslice webhook runs"
    if names.INTENT not in pod.metadata.annotations:
        raise Unplaceable(f"the pod has no {names.INTENT} annotation; {fix}")
    try:
        intent = records.decode(records.Intent, pod.metadata.annotations[names.INTENT])
    except records.RecordError as error:
        raise Unplaceable(f"{error}; {fix}") from error
    if set(intent.containers) != set(pod.gpu_containers):
        raise Unplaceable(f"the intent record does not name the containers that have a {names.SLOT}; {fix}")
    return intent
