"""The pods that wait, and the order in which they get room that has come free."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cachetools

from extender.allocator import gang_placement, kept_room
from extender.framework import pod_requests
from extender.scheduler import assumed, coscheduling, pod_groups, unschedulable
from gpuslice.api import objects
from policies.api import policy_set

Kind = assumed.Kind
WaitingPod = unschedulable.WaitingPod

# For which freed room is kept for the waiting pod whose turn it is. It outlasts kube-scheduler's backoff.
TURN_SECONDS = 20.0
MOST_REMEMBERED = 20_000
_MISSED_TURN_SECONDS = 60.0


class Order(NamedTuple):
    """Lower goes first."""

    borrows: bool  # it would not stay within its queue's guarantee
    minus_priority: int
    is_new: bool  # False for the rest of a gang that has bound members
    debt: float
    patience: int  # 0 after reserveAfter, 1 for a pod that kept room has delayed, and otherwise 2
    created: str
    arrival: int


class Entry(NamedTuple):
    """A pod that waits alone, or the waiting members of a gang."""

    pods: list[WaitingPod]
    group: pod_groups.Group | None = None
    tally: pod_groups.Count | None = None

    @property
    def need(self) -> int:
        return self.tally.need if self.tally else 1

    @property
    def name(self) -> str:
        pod = self.pods[0].pod
        return f"gang {pod.metadata.namespace}/{self.group.gang.name}" if self.group else pod.key


class SchedulingQueue:
    """`epoch` is the time, in seconds since 1970, at which `now` was 0. Not thread-safe."""

    def __init__(self, cache: assumed.Cache, epoch: float) -> None:
        self._cache, self._epoch = cache, epoch
        self.groups = pod_groups.Groups(cache)
        self.coscheduler = coscheduling.Coscheduler(cache, self.groups)
        self.filters = unschedulable.NodeFilters(cache.ledger)
        self.waiting: dict[str, WaitingPod] = {}  # a gang's members stay until they are bound
        self.turns: dict[str, tuple[WaitingPod, Order]] = {}  # served, until filter is asked about them
        self.to_wake: dict[str, objects.Pod] = {}  # whose turn it is, until kube-scheduler has been told
        self.version = 0  # goes up when a pod begins or ceases to wait
        # Until this time, evictable pods of fewer cards than this go ahead of others of their age.
        self.repaying = (-math.inf, 0.0)
        # Creation times are in whole seconds, so the order in which pods were first seen breaks ties.
        self._arrivals = cachetools.FIFOCache[str, int](MOST_REMEMBERED)
        self._serial = itertools.count()

    @property
    def is_plain(self) -> bool:
        """Without queues, gangs and kept room, CPU and memory are left to kube-scheduler."""
        live = self._cache.live
        return not (live.kept or self.groups.unbound or live.policies().queues)

    def rank(self, pod: objects.Pod) -> unschedulable.Rank:
        arrival = self._arrivals.setdefault(pod.metadata.uid, next(self._serial))
        return -pod.spec.priority, pod.metadata.creation_timestamp or "", arrival

    def find(self, uid: str) -> WaitingPod | None:
        return self.waiting.get(uid) or (self.turns[uid][0] if uid in self.turns else None)

    def take(self, uid: str) -> WaitingPod | None:
        if found := self.find(uid):
            self.version += 1
            for known in (self.waiting, self.turns):
                known.pop(uid, None)
        self.to_wake.pop(uid, None)
        return found

    def forget(self, uid: str) -> None:
        self.take(uid)
        self._arrivals.pop(uid, None)

    def add(
        self, pod: objects.Pod, code: str, nodes: Sequence[str], now: float, earlier: WaitingPod | None
    ) -> WaitingPod:
        fleet = self._cache.ledger.fleet()
        waiting = self.waiting[pod.metadata.uid] = self._new(pod, now, earlier)
        waiting.reason, waiting.rows, waiting.short = (
            code,
            fleet.rows(nodes),
            unschedulable.short_rows(fleet, pod),
        )
        waiting.tried_under = self._state()
        self.version += 1
        return waiting

    def add_alike(self, member: WaitingPod, group: pod_groups.Group, now: float) -> None:
        """Equal members would be offered the same nodes, so none has to be refused to learn that.

        A refused one goes to the back of kube-scheduler's queue, which may take longer than a bind waits.
        """
        count = self.groups.count(group)
        if len(count.unbound) < count.need:
            return
        unseen = [group.members[uid].pod for uid in count.together if uid not in self.waiting]
        if any(pod.spec != member.pod.spec for pod in unseen) or not member.can_be_judged():
            return
        for pod in unseen:
            waiting = self.waiting[pod.metadata.uid] = self._new(pod, now, None)
            waiting.reason, waiting.rows, waiting.short = member.reason, member.rows, member.short

    def add_part_bound(self, now: float) -> None:
        """After a crash they go first, although kube-scheduler may ask about other pods before them."""
        for pod in self.groups.part_bound() if self.groups.newly_bound else ():
            if pod.metadata.uid not in self.waiting:
                self.add(
                    pod, coscheduling.NO_ROOM, list(self._cache.ledger.nodes), now, None
                ).tried_under = None

    def forget_old(self, now: float) -> None:
        oldest = now - unschedulable.FORGET_SECONDS
        for uid in [uid for uid, waiting in self.waiting.items() if waiting.refused_at < oldest]:
            self.take(uid)
            if (group := self.groups.of(uid)) and not (group.members[uid].watched or group.attempt):
                self.groups.remove(uid)
        for uid, (waiting, _) in list(self.turns.items()):
            # kube-scheduler has refused the node itself, so filter is not going to hear of the pod.
            if waiting.refused_at == math.inf and not self._cache.has_place(uid):
                self.waiting[uid], waiting.history.not_before = (
                    self.turns.pop(uid)[0],
                    now + _MISSED_TURN_SECONDS,
                )

    def serve(self, now: float, up_to: objects.Pod | None = None, earlier: WaitingPod | None = None) -> None:
        """Reserves cards, in order, for the waiting pods and gangs that have come to fit."""
        while self.groups.changed:
            for uid in self.groups.changed.popitem()[1].members.keys() & self.waiting:
                self.waiting[uid].tried_under = None
        state, misfits = self._state(), set[object]()
        due = [
            waiting
            for waiting in self.waiting.values()
            if now >= waiting.history.not_before and waiting.tried_under != state
        ]
        if due and up_to and self.is_plain and now >= self.repaying[0]:
            rank = self.rank(up_to)
            due = [waiting for waiting in due if waiting.rank < rank]
        entries = self._entries(due)
        own = self._entries([self._new(up_to, now, earlier)]) if up_to and entries else []
        while entries:
            last = self._orders(own, now)[0] if own else None
            ordered, entries = self.in_order(entries, now), []
            for index, (order, entry) in enumerate(ordered):
                if last and order > last:
                    break
                if self._try(entry, order, now, misfits) and self._cache.live.policies().queues:
                    entries = [entry for _, entry in ordered[index + 1 :]]  # its queue's standing has changed
                    break

    def take_back_turns(
        self, request: pod_requests.Request, nodes: Sequence[str], now: float, earlier: WaitingPod | None
    ) -> bool:
        """Frees the room kept for pods behind this one, on a node where it then fits."""
        if not self.turns:
            return False
        cache, (own,) = self._cache, self._orders([Entry([self._new(request.pod, now, earlier)])], now)
        behind = {
            uid: cache.ledger.claims[uid].node
            for uid, (_, order) in self.turns.items()
            if order > own and cache.has_place(uid) and not cache.possibly_bound_to(uid)
        }
        if not (behind and (offered := sorted(set(behind.values()).intersection(nodes)))):
            return False
        node = cache.live.fork(offered).remove(*behind).evaluate(request.demand, offered, quick=True).best()
        for uid in (uid for uid in behind if behind[uid] == node):
            cache.reservations.end(uid, Kind.ASSUMED)
            self.waiting[uid] = self.turns.pop(uid)[0]
            self.to_wake.pop(uid, None)
        return node is not None

    def all_in_order(self, now: float) -> list[tuple[Order, Entry]]:
        return self.in_order(self._entries(self.waiting.values()), now)

    def in_order(self, entries: Sequence[Entry], now: float) -> list[tuple[Order, Entry]]:
        return sorted(zip(self._orders(entries, now), entries, strict=True), key=lambda pair: pair[0])

    def members(self, entry: Entry) -> list[gang_placement.Member]:
        """Those whose policy can be applied."""
        return [
            gang_placement.Member(request, waiting.allowed_rows(self.filters))
            for waiting in entry.pods
            if (request := self._request(waiting))
        ]

    def _state(self) -> tuple[int, policy_set.PolicySet]:
        return self._cache.ledger.room_version, self._cache.live.policies()

    def _new(self, pod: objects.Pod, now: float, earlier: WaitingPod | None) -> WaitingPod:
        created = pod.metadata.creation_timestamp
        since = min(objects.seconds(created) - self._epoch, now) if created else now
        history = earlier.history if earlier else unschedulable.History(since)
        return WaitingPod(pod, "", now, unschedulable.NO_ROWS, None, self.rank(pod), history=history)

    def _entries(self, pods: Iterable[WaitingPod]) -> list[Entry]:
        entries: list[Entry] = []
        together: dict[str, set[str]] = {}  # by a gang's key
        for waiting in pods:
            uid = waiting.pod.metadata.uid
            if (group := self.groups.of(uid)) and group.gang.key not in together:
                count = self.groups.count(group)
                members = together[group.gang.key] = set(count.together)
                if its := sorted(map(self.waiting.__getitem__, members & self.waiting.keys()), key=_by_rank):
                    entries.append(Entry(its, group, count))
            if not (group and uid in together[group.gang.key]):
                entries.append(Entry([waiting]))
        return entries

    def _request(self, waiting: WaitingPod) -> pod_requests.Request | None:
        with contextlib.suppress(pod_requests.Unplaceable):
            waiting.request = self._cache.live.resolve(waiting.pod, waiting.request)
            return waiting.request
        return None

    def _orders(self, entries: Sequence[Entry], now: float) -> list[Order]:
        live = self._cache.live
        policies, standings = live.policies(), dict[object, tuple[bool, float]]()
        overdue, counts = now - policies.settings.reserve_after, dict[str, pod_groups.Count]()

        def standing(entry: Entry) -> tuple[bool, float]:
            if not (requests := list(filter(None, map(self._request, entry.pods[: entry.need])))):
                return True, 0
            queue, demands = requests[0].queue, tuple(request.demand for request in requests)
            if self._cache.counts_as_nominated(entry.pods[0].pod.metadata.uid):  # the queue holds it already
                return bool(live.accounts.borrowed(queue).cards), live.accounts.debt(queue)
            if (key := (queue.name, demands)) not in standings:
                standings[key] = not live.accounts.within_guarantee(queue, demands), live.accounts.debt(queue)
            return standings[key]

        def lacks_members(group: pod_groups.Group) -> bool:
            if group.gang.key not in counts:
                counts[group.gang.key] = self.groups.count(group)
            count = counts[group.gang.key]
            return bool(count.bound) and len(count.bound) + count.others < count.size

        def order(entry: Entry) -> Order:
            first, (borrows, debt) = entry.pods[0], standing(entry) if policies.queues else (True, 0)
            group = entry.group or self.groups.of(first.pod.metadata.uid)
            started = bool(entry.tally.bound) if entry.tally else bool(group and lacks_members(group))
            starved = first.history.since <= overdue or bool(entry.tally and entry.tally.partial)
            patience = 0 if starved else 1 if now < self.repaying[0] and self._is_owed(entry) else 2
            return Order(borrows, entry.pods[-1].rank[0], not started, debt, patience, *first.rank[1:])

        return list(map(order, entries))

    def _is_owed(self, entry: Entry) -> bool:
        """Kept room delays small pods most, so afterwards those that can be evicted go first for a while."""
        request = (
            not entry.group and kept_room.is_safe_to_evict(entry.pods[0].pod) and self._request(entry.pods[0])
        )
        return bool(request and self._cache.live.accounts.need(request.demand).cards < self.repaying[1])

    def _try(self, entry: Entry, order: Order, now: float, misfits: set[object]) -> bool:
        waiting, cache = entry.pods[0], self._cache
        if now < (entry.group or waiting.history).not_before:
            return False
        state = self._state()
        for member in entry.pods:
            member.tried_under = state
        if entry.group and entry.tally:
            return self._try_gang(entry, entry.group, entry.tally, now)
        uid = waiting.pod.metadata.uid
        snapshot = cache.snapshot_for(uid)
        if not cache.has_place(uid) and (
            node := waiting.node_with_room(snapshot, misfits, None if self.is_plain else self.filters)
        ):
            with contextlib.suppress(pod_requests.Unplaceable):  # its cards come to more than its quota
                request = snapshot.within_quota(snapshot.resolve(waiting.pod, waiting.request))
                cache.assume(snapshot, request, [node], now).expires = now + TURN_SECONDS
                self.turns[uid], self.to_wake[uid] = (self.waiting.pop(uid), order), waiting.pod
                self.version += 1
                return True
        return False

    def _try_gang(self, entry: Entry, group: pod_groups.Group, count: pod_groups.Count, now: float) -> bool:
        if group.attempt or not self.coscheduler.is_complete(group, count, len(entry.pods)):
            return False
        group.releases, was_incomplete = self._cache.ledger.releases, group.code == coscheduling.INCOMPLETE
        try:
            for waiting in entry.pods if len(members := self.members(entry)) < count.need else ():
                self._cache.live.resolve(waiting.pod)
        except pod_requests.Unplaceable as error:
            self.coscheduler.refuse(group, waiting.pod, error)
            return False
        reserved = self.coscheduler.reserve(group, count, members, now)
        for waiting in entry.pods:
            waiting.history.not_before = group.not_before
        # Those that were told of missing members are tried once more, so that their message is true.
        for uid in reserved or (self.waiting.keys() & count.unbound if was_incomplete else ()):
            self.to_wake[uid] = self.waiting[uid].pod
        return bool(reserved)


def _by_rank(waiting: WaitingPod) -> unschedulable.Rank:
    return waiting.rank
