"""Which pods a waiting pod or gang may evict, and which of them it should evict first."""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Mapping

from extender.allocator import queues, snapshots
from extender.cache import reservations
from extender.framework import pod_info
from gpuslice.api import gangs, names, objects
from policies.api import policy_set, schema

Kind = reservations.Kind

BORROWER = -(2**32)  # below every priority


class Rules:
    """The snapshot must not change. `now` is in seconds since 1970."""

    def __init__(
        self,
        snapshot: snapshots.Snapshot,
        pod: objects.Pod,
        reserved: Mapping[str, Kind],
        now: float = math.inf,
        *,
        reclaims: bool = False,  # it stays within its guarantee
        recalls: bool = False,  # room is kept for it
    ) -> None:
        self.claims, self.reserved = snapshot.ledger.claims, reserved
        self.taken: Collection[str] = ()  # the victims of the gang's other members
        self.strict = True  # no queue ends below its guarantee
        self._accounts, self._pod, self._now = snapshot.accounts, pod, now
        self._reclaims, self._recalls = reclaims, recalls
        self._queue = self._accounts.queue_of(pod.metadata.namespace)
        self._gang = gang.key if (gang := gangs.of(pod.metadata)) else None
        self._levels: dict[str, int | None] = {}
        self._held = functools.cache(lambda uid: self._accounts.held_by(self.claims[uid]))

    def level(self, uid: str) -> int | None:
        """None for a pod that must stay. Victims of a lower level are preferred, however many they are."""
        if uid not in self._levels and uid in self.claims:
            members = [other for other in self.with_gangs([uid]) if self.claims[other].cards != {}]
            levels = [level for other in members if (level := self._level_alone(other)) is not None]
            found = max(levels) if levels and len(levels) == len(members) else None
            self._levels |= dict.fromkeys(members, found)
        return self._levels.get(uid)

    def may_go_alone(self, uids: Iterable[str]) -> bool:
        """Whether these can be evicted without breaking a gang or a guarantee."""
        running = [uid for uid in uids if uid in self.claims and not self.claims[uid].ending]
        if any(
            self.claims[other].cards
            for uid in running
            if self.claims[uid].gang
            for other in self.with_gangs([uid])
        ):
            return False
        with_cards = [uid for uid in running if self.claims[uid].cards]
        return all(self.level(uid) is not None for uid in with_cards) and self.keep_guarantees(with_cards)

    def with_gangs(self, uids: Iterable[str]) -> list[str]:
        claims = self.claims  # which lack the waiting gang's own members
        members = (self._members.get(claims[uid].gang, [uid]) for uid in uids if uid in claims)
        return list(dict.fromkeys(uid for its in members for uid in its))

    def preference(self, uids: Iterable[str]) -> tuple[float, ...]:
        """Lower is better: the fewest pods, the lowest priority, the greatest debt, and the youngest."""
        going = self.with_gangs(uids)
        claims = [self.claims[uid] for uid in going]
        debts = (self._accounts.debt(self._queue_of(claim)) for claim in claims)
        return (
            len(going),
            sum(self.level(uid) or 0 for uid in going),
            -min(debts, default=0) if self._accounts.policies.queues else 0,
            sum(claim.priority for claim in claims),
            -sum(claim.bound_at for claim in claims),
        )

    def keep_guarantees(self, uids: Iterable[str]) -> bool:
        """Whether only what is borrowed is taken from other queues."""
        by_queue: dict[str, dict[str, queues.Usage]] = collections.defaultdict(dict)
        owners: dict[str, schema.Queue] = {}
        for uid in self.with_gangs((*uids, *self.taken)) if self._accounts.policies.queues else ():
            claim = self.claims[uid]
            if (queue := self._queue_of(claim)) is not self._queue and self._accounts.counts(
                queue, self._held(uid)
            ):
                together = by_queue[owners.setdefault(queue.name, queue).name]
                together[claim.gang or uid] = together.get(claim.gang or uid, queues.Usage()).plus(
                    self._held(uid)
                )
        return all(self._is_borrowed(owners[name], its.values()) for name, its in by_queue.items())

    def why(self, uid: str) -> str:
        """For the Event of a victim."""
        claim = self.claims[uid]
        if claim.cards == {}:
            return "which needed the cards of this pod's gang"
        if self.level(uid) != BORROWER:
            return "of higher priority"
        if self._recalls and claim.lent:
            return "for which the room was kept that this pod had been lent"
        return f"as queue {self._queue.name!r} took back its guarantee"

    def _level_alone(self, uid: str) -> int | None:
        claim = self.claims[uid]
        if (
            not claim.cards
            or claim.lingering
            or claim.gang == self._gang
            or self.reserved.get(uid) is Kind.ASSUMED
        ):
            return None
        priority, queue = self._pod.spec.priority, self._queue_of(claim)
        level = claim.priority if claim.priority < priority else None
        if self._recalls and claim.lent and claim.priority <= priority:
            level = BORROWER
        if queue is self._queue:
            return level
        age = (
            math.inf
            if claim.ending or self.reserved.get(uid) is Kind.NOMINATED
            else self._now - claim.bound_at
        )
        if age < queue.min_runtime or (
            self._accounts.counts(queue, self._held(uid))
            and not queues.over(self._accounts.used(queue), self._accounts.guarantee(queue))
        ):
            return None
        # A pod without a queue has no minRuntime of its own. Kueue would admit its pods again at once.
        settled = queue is not policy_set.NO_QUEUE or age >= self._queue.min_runtime
        return (
            BORROWER
            if self._reclaims and settled and names.KUEUE_ADMITTED not in dict(claim.labels)
            else level
        )

    def _is_borrowed(self, queue: schema.Queue, victims: Collection[queues.Usage]) -> bool:
        left, guarantee = (
            self._accounts.used(queue).plus(queues.total(victims), -1),
            self._accounts.guarantee(queue),
        )
        if self.strict:
            return queues.reaches(left, guarantee)
        # Victims may lie partly within the guarantee. None can come back within it, so there is no loop.
        return all(queues.over(left.plus(victim), guarantee) for victim in victims)

    def _queue_of(self, claim: pod_info.Claim) -> schema.Queue:
        return self._accounts.queue_of(claim.namespace)

    @functools.cached_property
    def _members(self) -> dict[str, list[str]]:
        members = collections.defaultdict(list)
        for uid, claim in self.claims.items():
            if claim.gang:
                members[claim.gang].append(uid)
        return members
