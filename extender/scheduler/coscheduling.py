"""Binds a gang whole or not at all: room is reserved for all members, and each bind waits for the others.

kube-scheduler counts the CPU and memory of a pod whose bind waits, so the wait does what Permit would.
"""

import dataclasses
import math
from collections.abc import Sequence

from extender.allocator import gang_placement
from extender.framework import pod_requests
from extender.scheduler import assumed, pod_groups
from gpuslice.api import gangs, objects
from gpuslice.text import spelling

Kind = assumed.Kind

WAIT_SECONDS = 25.0  # well over kube-scheduler's backoff, and well within the httpTimeout of its calls
UNDO_SECONDS = 60.0  # for which a gang may be bound in part
INCOMPLETE, NO_ROOM, BINDING = "gang_incomplete", "gang_no_room", "gang_binding"
_LONGEST_BACKOFF = 60.0
_PAUSE_PER_MEMBER = 0.02  # after a trial has failed: many times what it took
_NEARLY = 8  # a gang that lacks room for no more members than this is looked at whenever a pod ends
_NAMED = 3


@dataclasses.dataclass
class Waits(assumed.Refusal):
    """The bind must wait until the attempt is decided, and then begin again."""

    attempt: pod_groups.Attempt

    def __str__(self) -> str:
        return "the other members of the pod's gang are not ready to be bound"


class Coscheduler:
    """Not thread-safe."""

    def __init__(self, cache: assumed.Cache, groups: pod_groups.Groups) -> None:
        self._cache, self._groups = cache, groups
        self._attempts: dict[str, tuple[pod_groups.Group, pod_groups.Attempt]] = {}

    @property
    def held(self) -> list[str]:
        """The UIDs of the members for which room is reserved."""
        return [uid for _, attempt in self._attempts.values() for uid in attempt.members]

    def is_complete(self, group: pod_groups.Group, count: pod_groups.Count, refused: int) -> bool:
        """Whether enough members have been `refused` by now, so that their nodes are known."""
        if group.gang.source and not group.details:
            problem = f"waits for gpuslice to read its {group.gang.source.resource[:-1]}"
        elif group.details and group.details.problem:
            problem = group.details.problem
        elif count.need > gangs.MOST_MEMBERS:
            problem = f"has {count.size} members, and the limit is {gangs.MOST_MEMBERS}; split it"
        elif len(count.unbound) < count.need:
            exist = len(count.bound) + len(count.unbound) + count.others
            problem = f"waits for its members: {exist} of {count.size} exist"
            if len(group.members) > exist:
                problem += ", not counting those without a GPU that have no node"
        elif refused < count.need:
            problem = f"waits for the scheduler to try all of its {count.size} members"
        else:
            return True
        _note(group, INCOMPLETE, problem)
        return False

    def refuse(self, group: pod_groups.Group, pod: objects.Pod, error: pod_requests.Unplaceable) -> None:
        _note(group, error.code, f"waits for member {pod.metadata.name}: {error}")

    def reserve(
        self,
        group: pod_groups.Group,
        count: pod_groups.Count,
        members: Sequence[gang_placement.Member],
        now: float,
    ) -> list[str]:
        """Reserves room for as many members as are needed, or for none. Returns their UIDs."""
        cache = self._cache
        if len(self.held) + count.need > gangs.MOST_MEMBERS:
            group.not_before = now + 1
            _note(group, BINDING, "waits for other gangs to be bound")
            return []
        outcome = gang_placement.place_all(cache.snapshot_for(*count.unbound), members, count.need)
        if not (outcome.choices and outcome.trial):
            far = count.need - outcome.fitting > _NEARLY
            group.not_before = now + _PAUSE_PER_MEMBER * count.need * (1 if outcome.trial else far / 10)
            fit = f"{count.size - count.need + outcome.fitting} of {count.size} members fit"
            problem = outcome.problem
            _note(
                group, problem.code if problem else NO_ROOM, f"waits: {fit}" + f"; {problem}" * bool(problem)
            )
            return []
        attempt = group.attempt = pod_groups.Attempt(list(outcome.choices), now + WAIT_SECONDS)
        self._attempts[group.gang.key] = group, attempt
        for member in members:
            if choice := outcome.choices.get(member.uid):
                found = choice, outcome.trial.ledger.claims[member.uid]
                cache.reserve(member.request, found, attempt.deadline + assumed.HOLD_SECONDS)
                group.members[member.uid].next = ""
            else:
                cache.reservations.end(member.uid, Kind.NOMINATED)
        _note(group, BINDING, "has room, and is being bound")
        return attempt.members

    def confirm(
        self, group: pod_groups.Group, pod: objects.Pod, nodes: Sequence[str], now: float
    ) -> str | None:
        """The member's node. If kube-scheduler does not offer the planned one, that is chosen anew."""
        uid, cache, attempt = pod.metadata.uid, self._cache, group.attempt
        if not (attempt and uid in attempt.members):
            return None
        attempt.arrived.discard(uid)
        attempt.confirmed.add(uid)
        if cache.has_place(uid) and (node := cache.ledger.claims[uid].node) in nodes:
            return node
        cache.reservations.end(uid, Kind.ASSUMED)
        snapshot = cache.snapshot_for(uid)
        try:
            request = snapshot.within_quota(snapshot.resolve(pod))
            if other := snapshot.best_node(request.demand, snapshot.ledger.fleet().rows(nodes)):
                cache.assume(snapshot, request, [other], now)
                return other
        except pod_requests.Unplaceable as error:
            self._give_up(group, f"member {pod.metadata.name} cannot be placed: {error}", now)
        else:
            self._give_up(
                group,
                f"none of the nodes that suit member {pod.metadata.name} has room beside the others",
                now,
            )
        return None

    def permit(self, uid: str, node: str, now: float) -> str:
        """Lets a bind go on, with its placement's `next_member`. Raises `Waits`, or another `Refusal`."""
        group = self._groups.of(uid)
        if not (group and (member := group.members[uid]).has_gpu):
            return ""
        if group.attempt and uid in group.attempt.members:
            self._arrive(group, group.attempt, uid, node, now)
        elif not member.next:
            if self._groups.together(uid):
                raise assumed.Refusal(f"gang {spelling.quote(group.gang.name)} must be placed whole")
            member.next = uid if self._groups.count(group).size != 1 else ""
        return member.next

    def lose(self, uid: str) -> None:
        """The pod is ending, or has left its gang."""
        for group, attempt in list(self._attempts.values()):
            if uid in attempt.members:
                self._give_up(group, "one of its members has gone", -math.inf)

    def expire(self, now: float) -> None:
        for group, attempt in list(self._attempts.values()):
            if attempt.deadline <= now:
                late = [
                    group.members[uid].pod.metadata.name
                    for uid in attempt.members
                    if uid not in attempt.arrived
                ]
                self._give_up(
                    group,
                    f"{spelling.listing(late, _NAMED)} did not come to be bound in {WAIT_SECONDS:g} s",
                    now,
                )
                for uid in set(attempt.members) - attempt.confirmed:
                    if not group.members[uid].watched:
                        self._groups.remove(uid)

    def to_undo(self, now: float) -> list[objects.Pod]:
        """The bound members of gangs that have been bound in part for too long, if they will be replaced."""
        found = []
        for group in self._groups.waiting():
            if not (count := self._groups.count(group)).partial:
                group.partial_since = None
            elif group.partial_since is None:
                group.partial_since = now
            elif now >= group.partial_since + UNDO_SECONDS and not group.attempt:
                group.partial_since = now  # if a disruption budget is in the way, it is asked again then
                found += [pod for uid in count.bound if (pod := group.members[uid].pod).metadata.controller]
        return found

    def _arrive(
        self, group: pod_groups.Group, attempt: pod_groups.Attempt, uid: str, node: str, now: float
    ) -> None:
        cache = self._cache
        attempt.arrived.add(uid)
        try:
            self._check(uid, node, now)
            if len(attempt.arrived) < len(attempt.members):
                raise Waits(attempt)
            for other in attempt.members:
                self._check(other, cache.ledger.claims[other].node if cache.has_place(other) else "", now)
        except Waits:
            raise
        except assumed.Refusal as refusal:
            self._give_up(group, str(refusal), now)
            raise
        for one, following in zip(attempt.members, [*attempt.members[1:], attempt.members[0]], strict=True):
            group.members[one].next = following
        group.failures, group.last_sent = 0, frozenset(attempt.members)
        self._end(group)

    def _check(self, uid: str, node: str, now: float) -> None:
        if not (reservation := self._cache.reservations.get(uid, Kind.ASSUMED)):
            raise assumed.Refusal("one of its members has lost its room")
        self._cache.checked(reservation, node, now).expires = now + WAIT_SECONDS + assumed.HOLD_SECONDS

    def _give_up(self, group: pod_groups.Group, problem: str, now: float) -> None:
        if attempt := group.attempt:
            for uid in attempt.members:
                self._cache.reservations.end(uid, Kind.ASSUMED)
            group.not_before = now + min(2.0**group.failures, _LONGEST_BACKOFF)
            group.failures = min(group.failures + 1, 10)
            _note(group, NO_ROOM, f"was not bound, and will be tried again: {problem}")
            attempt.problem = group.text
            self._end(group)

    def _end(self, group: pod_groups.Group) -> None:
        _, attempt = self._attempts.pop(group.gang.key)
        group.attempt, self._groups.changed[group.gang.key] = None, group
        attempt.decided.set()


def _note(group: pod_groups.Group, code: str, text: str) -> None:
    group.code, group.text = code, f"gang {spelling.quote(group.gang.name)} {text}"
