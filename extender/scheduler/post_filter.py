"""Chooses for whom room is kept or made. It starts from all that wait, as filter does not hear of each."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from extender.allocator import kept_room
from extender.framework import pod_requests
from extender.preemption import keeping, planning
from extender.scheduler import assumed, scheduling_queue, unschedulable
from gpuslice.api import reasons

Kind = assumed.Kind
Reason = reasons.Reason

EVICTED_SECONDS = 10.0  # by then the watch has brought the deletion
DEFRAGMENT_AFTER_SECONDS = 10.0  # room often comes free by itself, as in a rollout
_AGAIN_SECONDS = 5.0  # even if nothing has changed, since pods grow old and budgets recover
_LEAST_KEPT_SECONDS = 3600
# Whatever keeps a pod from the room that was made for it, it does not go on evicting.
_MOST_PREEMPTIONS, _PER_SECONDS = 3, 3600
_OVER = (pod_requests.OverQuota.code, pod_requests.OverLimit.code)
# The reasons that no pod's end would remove
_LASTING = {reason.code for reason in list(Reason)[: list(Reason).index(Reason.OTHER_NAMESPACE)]} - {
    Reason.OVER_LIMIT.code,
    Reason.CORE_QUOTA.code,
    *_OVER,
} | {pod_requests.Unplaceable.code}


class Round(NamedTuple):
    """Copies, so that the slow work needs no lock."""

    cluster: Callable[[], planning.Cluster]
    starved: list[planning.Job]  # both are in order
    preemptors: list[planning.Job]
    ahead: Callable[[planning.Job], set[str]]
    lasting: set[str]  # pods beside which no room is kept

    def run(
        self, budgets: Callable[[], planning.Budgets]
    ) -> tuple[kept_room.Kept | None, planning.Preemption | None]:
        cluster, jobs, kept = self.cluster(), self.preemptors, None
        for job in _unlike(self.starved):
            if kept := keeping.choose(cluster, job, budgets(), self.ahead(job), self.lasting):
                jobs = jobs if kept.blockers or any(job is other for other in jobs) else [*jobs, job]
                break
        cluster.snapshot.kept = kept
        return kept, next(filter(None, (planning.plan(cluster, job, budgets) for job in _unlike(jobs))), None)


class PostFilter:
    """Not thread-safe."""

    def __init__(self, cache: assumed.Cache, queue: scheduling_queue.SchedulingQueue, epoch: float) -> None:
        self._cache, self._queue, self._epoch = cache, queue, epoch
        self._last: tuple[object, float] = (None, 0)
        self._blocking: dict[str, float] = {}  # by UID, since when the pod has been on kept cards
        self._loans: set[str] = set()  # the UIDs of pods that were bound to kept cards
        self._planned: planning.Preemption | None = None  # until its victims are evicted
        self._freed: tuple[str, ...] = ()  # since the last round began
        self._given_up: dict[str, tuple[float, float]] = {}  # by a pod's UID: until when, and for how long

    def begin(self, now: float) -> Round | None:
        """None if there is nothing to do."""
        cache, queue = self._cache, self._queue
        cache.evicted = {uid: at for uid, at in cache.evicted.items() if now < at + EVICTED_SECONDS}
        if self._last[0] == self._state() and now < self._last[1] + _AGAIN_SECONDS:
            return None
        queue.serve(now)
        self._last, self._freed = (self._state(), now), ()
        return self.round(now)

    def round(self, now: float) -> Round | None:
        cache, queue = self._cache, self._queue
        ready = [(order, entry) for order, entry in queue.all_in_order(now) if self._is_ready(entry, now)]
        starved = self._starved(ready)
        if not starved:
            self.keep(None, now)
        preemptors = [pair for pair in ready if self._may_preempt(*pair, now)]
        if not (starved or preemptors):
            return None
        jobs = {
            entry.pods[0].pod.metadata.uid: self.job(order, entry) for order, entry in (*starved, *preemptors)
        }
        nominated = {
            reservation.pod.metadata.uid for reservation in cache.reservations.of_kind(Kind.NOMINATED)
        }
        gangs = [
            (order, [waiting.pod.metadata.uid for waiting in entry.pods])
            for order, entry in ready
            if entry.group
        ]

        def ahead(job: planning.Job) -> set[str]:
            own = (not job.guaranteed, -job.pod.spec.priority, True)
            return nominated.union(*(uids for order, uids in gangs if order[:3] < own)) - job.uids

        def chosen(pairs: Sequence[tuple[object, scheduling_queue.Entry]]) -> list[planning.Job]:
            return [job for _, entry in pairs if (job := jobs[entry.pods[0].pod.metadata.uid])]

        return Round(self.cluster(now), chosen(starved), chosen(preemptors), ahead, self._lasting(now))

    def jobs(self, now: float, *, unasked: bool) -> list[planning.Job]:
        """For defragmenting: those that only lack room, in their order."""
        ready = [
            (order, entry) for order, entry in self._queue.all_in_order(now) if self._is_ready(entry, now)
        ]
        if unasked:
            ready = [pair for pair in ready if _may_defragment(pair[1].pods[0].history, now)]
        jobs = filter(None, (self.job(order, entry) for order, entry in ready))
        return [job for job in jobs if job.may_evict or not unasked]

    def cluster(self, now: float) -> Callable[[], planning.Cluster]:
        cache = self._cache
        copies = cache.live.fork(), cache.reservations.kinds(), set(cache.evicted)
        return lambda: planning.Cluster(*copies, now + self._epoch)

    def job(self, order: scheduling_queue.Order, entry: scheduling_queue.Entry) -> planning.Job | None:
        members = [member for member in self._queue.members(entry) if member.request.demand.parts]
        return (
            planning.Job(entry.name, members, entry.need, not order.borrows)
            if len(members) >= entry.need
            else None
        )

    def keep(self, kept: kept_room.Kept | None, now: float) -> None:
        live, ledger = self._cache.live, self._cache.ledger
        old = live.kept
        self._loans &= ledger.claims.keys()
        self._blocking = {uid: self._blocking.get(uid, now) for uid in (kept.blockers if kept else ())}
        kept = live.kept = kept and kept._replace(
            freed=self._freed, lending=bool(kept.blockers - self._loans)
        )
        if old and old.name != (kept and kept.name) and not old.members.isdisjoint(ledger.claims):
            self._queue.repaying = now + live.policies().settings.reserve_after, old.cards_per_pod
        ledger.room_version += _effect(old) != _effect(kept)

    def note_loan(self, uid: str) -> None:
        self._loans.add(uid)

    def note_end(self, uid: str) -> None:
        """The next round must see the pod's cards, before a pod that is behind takes them."""
        live, claim = self._cache.live, self._cache.ledger.claims.get(uid)
        if live.kept and live.kept.blockers and claim and claim.cards:
            self._freed += tuple(claim.cards)
            live.kept = live.kept._replace(freed=(*live.kept.freed, *claim.cards))

    def accept(self, preemption: planning.Preemption, now: float) -> bool:
        """Whether it may be carried out. If that fails, its job is not planned for again at once."""
        histories = self._histories(preemption.job)
        if not preemption.victims:
            self._last = (None, 0)
            return True
        if not histories or not all(
            _has_preemptions_left(history.preempted_at, now) for history in histories
        ):
            return False
        self._planned = preemption
        for history in histories:
            history.plan_after = now + _AGAIN_SECONDS
        return True

    def note_evicted(self, now: float) -> None:
        """Only now does the preemption count against its job."""
        if self._planned and self._planned.victims.keys() <= self._cache.evicted.keys():
            for history in self._histories(self._planned.job):
                history.preempted_at, history.plan_after = (
                    [*history.preempted_at[-_MOST_PREEMPTIONS:], now],
                    now,
                )
            self._planned, self._last = None, (None, 0)

    def _histories(self, job: planning.Job) -> list[unschedulable.History]:
        return [waiting.history for uid in job.uids if (waiting := self._queue.waiting.get(uid))]

    def _state(self) -> object:
        ledger = self._cache.ledger
        return ledger.room_version, self._queue.version, self._cache.live.policies()

    def _is_ready(self, entry: scheduling_queue.Entry, now: float) -> bool:
        """Whether only room is missing, and none is on its way."""
        cache, first = self._cache, entry.pods[0]
        uids = [waiting.pod.metadata.uid for waiting in entry.pods]
        nominated = list(filter(cache.counts_as_nominated, uids))
        if len(nominated) >= entry.need or any(map(cache.has_place, uids)):
            return False
        for uid in nominated:  # the others have lost theirs
            cache.reservations.end(uid, Kind.NOMINATED)
        if entry.group and entry.tally:
            backs_off = entry.group.failures and now < entry.group.not_before
            return not backs_off and self._queue.coscheduler.is_complete(entry.group, entry.tally, len(uids))
        return now >= first.history.not_before and (first.reason not in _LASTING or first.short.size > 0)

    def _starved(
        self, ready: Sequence[tuple[scheduling_queue.Order, scheduling_queue.Entry]]
    ) -> list[tuple[scheduling_queue.Order, scheduling_queue.Entry]]:
        """The one that has room kept stays first among its equals."""
        holder = kept.name if (kept := self._cache.live.kept) else ""
        starved = [(order, entry) for order, entry in ready if not order.patience]
        return sorted(starved, key=lambda pair: (pair[0][:3], pair[1].name != holder))

    def _lasting(self, now: float) -> set[str]:
        """A pod that has been waited for too long may never end. Each time, it is given up on for longer."""
        longest = max(self._cache.live.policies().settings.reserve_after, _LEAST_KEPT_SECONDS)
        for uid in [uid for uid, since in self._blocking.items() if now >= since + longest]:
            pause = 4 * self._given_up[uid][1] if uid in self._given_up else longest
            self._given_up[uid] = now + pause, pause
            del self._blocking[uid]
        self._given_up = {uid: its for uid, its in self._given_up.items() if uid in self._cache.ledger.claims}
        return {uid for uid, (until, _) in self._given_up.items() if now < until}

    def _may_preempt(self, order: scheduling_queue.Order, entry: scheduling_queue.Entry, now: float) -> bool:
        """Where it is a matter of priority and one node alone, filter has asked for preemption already."""
        first, ledger = entry.pods[0], self._cache.ledger
        if now < first.history.plan_after or not _has_preemptions_left(first.history.preempted_at, now):
            return False
        outranks = min(ledger.priorities, default=math.inf) < -order.minus_priority
        unheard = first.reason in _OVER or bool(self._queue.groups) or not self._queue.is_plain
        return not order.borrows or (outranks and unheard)


def _may_defragment(history: unschedulable.History, now: float) -> bool:
    waited = now >= max(history.since + DEFRAGMENT_AFTER_SECONDS, history.plan_after)
    return waited and _has_preemptions_left(history.preempted_at, now)


def _has_preemptions_left(times: Sequence[float], now: float) -> bool:
    return sum(now < at + _PER_SECONDS for at in times) < _MOST_PREEMPTIONS


def _effect(kept: kept_room.Kept | None) -> object:
    return kept and kept._replace(blockers=frozenset(["any"] if kept.blockers else []))


def _unlike(jobs: Sequence[planning.Job]) -> Iterator[planning.Job]:
    """What fails for one job would fail for those that are like it."""
    seen = set()
    for job in jobs:
        if (likeness := job.likeness) not in seen:
            seen.add(likeness)
            yield job
