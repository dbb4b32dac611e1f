"""What each queue holds, against its guarantee and its limit."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from extender.cache import ledgers
from extender.framework import node_arrays, pod_info, pod_requests
from gpuslice.api import pod_allocations, records
from gpuslice.text import units
from policies.api import policy_set, schema

_ROUNDING = 1e-6  # three thirds of a card are one card


class Usage(NamedTuple):
    """It has the fields of `schema.Amounts`."""

    cards: float = 0
    memory: float = 0  # in MiB
    core: float = 0

    def plus(self, other: "Usage", times: float = 1) -> "Usage":
        return Usage(self[0] + times * other[0], self[1] + times * other[1], self[2] + times * other[2])


Bound = Mapping[str, float]  # by field of `Usage`. One that is missing is not bounded.


def bound_of(amounts: schema.Amounts, scale: float = 1) -> Bound:
    given = zip(Usage._fields, msgspec.structs.astuple(amounts), strict=True)
    return {field: amount * scale for field, amount in given if amount is not None}


def over(used: Usage, bound: Bound) -> str | None:
    """The first field in which it is over the bound."""
    return next((field for field, most in bound.items() if getattr(used, field) > most + _ROUNDING), None)


def reaches(used: Usage, bound: Bound) -> bool:
    return any(getattr(used, field) >= least - _ROUNDING for field, least in bound.items())


def show(field: str, amount: float) -> str:
    if field == "cards":
        return f"{round(amount, 2):g} card{'s' * (round(amount, 2) != 1)}"
    return (
        units.format_mib(round(amount)) + " of memory" if field == "memory" else f"{amount:.0f}% of compute"
    )


def total(usages: Iterable[Usage]) -> Usage:
    return functools.reduce(Usage.plus, usages, Usage())


class Accounts:
    """It holds until the ledger or the policies change. Namespaces without a queue count as one more."""

    def __init__(self, ledger: ledgers.Ledger, policies: policy_set.PolicySet) -> None:
        self._ledger, self.policies = ledger, policies
        fleet = ledger.fleet()
        self.version = fleet.version
        self._kinds = tuple(kind for kind in fleet.kinds if kind.size_mib and fleet.sizes[kind.size_mib])
        memory_mib = sum(size * count for size, count in fleet.sizes.items())
        self.cluster = Usage(
            fleet.physical_cards, memory_mib, fleet.physical_cards * pod_allocations.WHOLE_CORE
        )
        self._guarantees: dict[str, Bound] = {}

    def queue_of(self, namespace: str) -> schema.Queue:
        try:
            return self.policies.queue_for(namespace)
        except policy_set.UnknownNamespace:  # it has been deleted
            return policy_set.NO_QUEUE

    def used(self, queue: schema.Queue) -> Usage:
        return self._used.get(queue.name, Usage())

    def held_by(self, claim: pod_info.Claim) -> Usage:
        memory_mib, core, _ = claim.counted
        return Usage(claim.cards_held(self._ledger.card_sizes(claim.node)), memory_mib, core)

    def need(self, demand: pod_requests.Demand) -> Usage:
        """On the suitable cards of which it would take the smallest part."""
        return min(_needs(demand, self._kinds).values(), default=Usage())

    @functools.cached_property
    def promised(self) -> float:
        """The sum of the guarantees, as a part of the cluster."""
        parts = [
            {field: amount / (getattr(self.cluster, field) or math.inf) for field, amount in bound.items()}
            for bound in (bound_of(queue.guarantee) for queue in self.policies.queues)
        ]
        return max(
            sum(min((its[key] for key in ("cards", field) if key in its), default=0) for its in parts)
            for field in ("memory", "core")
        )

    def guarantee(self, queue: schema.Queue) -> Bound:
        """Where more is promised than the cluster has, all are scaled down alike."""
        if queue.name not in self._guarantees:
            self._guarantees[queue.name] = bound_of(queue.guarantee, 1 / max(self.promised, 1))
        return self._guarantees[queue.name]

    def counts(self, queue: schema.Queue, usage: Usage) -> bool:
        """A share without compute is no part of a guarantee of compute alone."""
        return any(getattr(usage, field) for field in self.guarantee(queue))

    def within_guarantee(self, queue: schema.Queue, demands: Sequence[pod_requests.Demand]) -> bool:
        if not (guarantee := self.guarantee(queue)):
            return False
        options = [_needs(demand, self._kinds) for demand in demands]
        # Pods that are alike go to cards of one kind. Others are taken at their least.
        needs = (
            total(its.get(kind) or min(its.values(), default=Usage()) for its in options)
            for kind in options[0]
        )
        return any(
            self.counts(queue, need) and not over(self.used(queue).plus(need), guarantee) for need in needs
        )

    def borrowed(self, queue: schema.Queue) -> Usage:
        """What it holds above its guarantee. In a field that the guarantee lacks, that is in proportion."""
        used, guarantee = self.used(queue), self.guarantee(queue)
        parts = (
            1 - most / held for field, most in guarantee.items() if (held := getattr(used, field)) > most
        )
        return Usage().plus(used, max(parts, default=0) if guarantee else 1)

    def debt(self, queue: schema.Queue) -> float:
        """Spare room goes to the queue with the least."""
        return round(self.borrowed(queue).cards / queue.weight, 6)

    def within(
        self, demand: pod_requests.Demand, queue: schema.Queue, bound: Bound, held: Usage
    ) -> pod_requests.Demand:
        """Rules out the kinds of card on which the pod would pass the bound. It has `held` already."""
        used, needs = self.used(queue).plus(held, -1), _needs(demand, self._kinds)
        kinds = [kind for kind, need in needs.items() if not _exceeds(used, need, bound)]
        if len(kinds) == len(needs):
            return demand
        if not kinds:
            _check(queue, used, min(needs.values()), bound)
        sizes = [kind.size_mib for kind in kinds]
        # Among MIG instances and plain cards, the need does not go by size alone.
        models = sorted({kind.model for kind in kinds}) if any(kind.part < 1 for kind in needs) else ()
        selector = records.Selector(tuple(models), min_memory_mib=min(sizes), max_memory_mib=max(sizes))
        return msgspec.structs.replace(demand, within_limit=selector)

    def check(self, claim: pod_info.Claim, queue: schema.Queue) -> None:
        """Checks the cards that were chosen, whose amounts are now exact."""
        _check(queue, self.used(queue), self.held_by(claim), bound_of(queue.limit))

    @functools.cached_property
    def _used(self) -> dict[str, Usage]:
        used: dict[str, Usage] = {}
        for namespace, cards in self._ledger.cards_held().items():
            name, (memory_mib, core, _) = self.queue_of(namespace).name, self._ledger.granted(namespace)
            used[name] = used.get(name, Usage()).plus(Usage(cards, memory_mib, core))
        return used


def _exceeds(used: Usage, need: Usage, bound: Bound) -> str | None:
    return over(used.plus(need), {field: most for field, most in bound.items() if getattr(need, field)})


def _check(queue: schema.Queue, used: Usage, need: Usage, bound: Bound) -> None:
    if field := _exceeds(used, need, bound):
        wanted = getattr(need, field)
        alone = "; the pod alone is over the limit, so ask for less" * (wanted > bound[field] + _ROUNDING)
        # What the queue holds is left out, as kube-scheduler rewrites the pod whenever this text changes.
        raise pod_requests.OverLimit(
            f"over the limit of queue {queue.name!r}: the pod needs {show(field, wanted)}, "
            f"and the queue may hold {show(field, bound[field])} in all{alone}",
            field,
        )


@functools.lru_cache(maxsize=4096)
def _needs(demand: pod_requests.Demand, kinds: tuple[node_arrays.Kind, ...]) -> dict[node_arrays.Kind, Usage]:
    """By each suitable kind of card."""
    stages = demand.asks_by_stage

    def of(ask: records.Ask, kind: node_arrays.Kind) -> Usage:
        memory_mib = pod_requests.memory_on([ask], kind.size_mib)
        cards = 1 if ask.exclusive else pod_allocations.part_of_card(memory_mib, ask.core, kind.size_mib)
        return Usage(cards * kind.part, memory_mib, pod_info.core_of_card(ask.core, kind.part))

    by_stage = {
        kind: [total(of(ask, kind) for ask in asks) for asks in stages]
        for kind in filter(demand.may_use, kinds)
    }
    return {kind: Usage(*map(max, zip(*usages, strict=True))) for kind, usages in by_stage.items()}
