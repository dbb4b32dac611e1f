"""The members of each gang, and how many of them must be placed together."""

import dataclasses
import math
import threading
from typing import NamedTuple

from extender.scheduler import assumed
from gpuslice.api import gangs, names, objects, records

_DEFAULT_SCHEDULERS = ("", "default-scheduler", *names.SCHEDULERS)


class Details(NamedTuple):
    """What other objects say about a gang."""

    size: int = 0  # by its PodGroup
    leader_first: bool = False  # its workers are made only once its leader runs
    succeeded: int = 0  # pods of its Job
    problem: str = ""  # why they cannot be read


@dataclasses.dataclass
class Member:
    pod: objects.Pod
    size: int
    has_gpu: bool
    watched: bool  # no event ends a pod that was gone before its filter
    next: str = ""  # as in `records.Placement.next_member`, once its Binding may be sent


@dataclasses.dataclass
class Attempt:
    """Room is reserved for these members, and their binds wait for each other."""

    members: list[str]
    deadline: float
    confirmed: set[str] = dataclasses.field(default_factory=set)  # at filter
    arrived: set[str] = dataclasses.field(default_factory=set)  # at bind
    decided: threading.Event = dataclasses.field(default_factory=threading.Event)
    problem: str = ""  # why it was given up


class Count(NamedTuple):
    size: int
    bound: list[str]  # the UIDs of members with a GPU
    unbound: list[str]
    others: int  # members without a GPU that count
    need: int  # of the unbound ones together. With 0 each is placed alone.
    partial: bool = False

    @property
    def together(self) -> list[str]:
        return self.unbound if self.need else []


@dataclasses.dataclass
class Group:
    gang: gangs.Gang
    members: dict[str, Member] = dataclasses.field(default_factory=dict)
    details: Details | None = None
    attempt: Attempt | None = None
    code: str = ""  # this and `text` say why it waits
    text: str = ""
    last_sent: frozenset[str] = frozenset()  # the UIDs of the members whose Bindings last went together
    releases: int = -1  # the ledger's, when it was last tried
    failures: int = 0
    not_before: float = -math.inf
    partial: bool = False  # it stays so although the missing member is replaced
    partial_since: float | None = None


class Groups:
    """A pod that is ending, or has a scheduling gate, is no member. Not thread-safe."""

    def __init__(self, cache: assumed.Cache) -> None:
        self._cache = cache
        self._by_key: dict[str, Group] = {}
        self._by_member: dict[str, Group] = {}
        self.unbound: set[str] = set()  # the UIDs of members that have a GPU and no node
        self.changed: dict[str, Group] = {}  # by key, until they are tried again
        self.newly_bound: set[str] = set()  # keys, until `part_bound` is asked

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def of(self, uid: str) -> Group | None:
        return self._by_member.get(uid)

    def waiting(self) -> list[Group]:
        return list(
            {group.gang.key: group for group in map(self._by_member.__getitem__, self.unbound)}.values()
        )

    def put(self, pod: objects.Pod, *, watched: bool) -> None:
        uid, gang = pod.metadata.uid, gangs.of(pod.metadata)
        counts = gang and not (pod.finished or pod.metadata.deletion_timestamp or pod.spec.scheduling_gates)
        if (old := self._by_member.get(uid)) and not watched:
            return
        if old and not (gang and counts and old.gang.key == gang.key):
            self.remove(uid)
        if not (gang and counts):
            return
        group = self._by_member[uid] = self._by_key.setdefault(gang.key, Group(gang))
        before, has_gpu = group.members.get(uid), bool(pod.gpu_containers)
        member = group.members[uid] = Member(pod, gang.size, has_gpu, watched, before.next if before else "")
        if pod.spec.node_name:
            member.next = placement.next_member if (placement := pod.record(records.Placement)) else ""
            self.unbound.discard(uid)
            self.newly_bound.add(gang.key)
            group.partial = group.partial and self.count(group).partial
        elif has_gpu:
            self.unbound.add(uid)
        if not before or (before.size, before.pod.spec.node_name) != (gang.size, pod.spec.node_name):
            self.changed[gang.key] = group

    def remove(self, uid: str) -> None:
        if group := self._by_member.pop(uid, None):
            self.unbound.discard(uid)
            del group.members[uid]
            self.changed[group.gang.key] = group
            if not group.members:
                del self._by_key[group.gang.key], self.changed[group.gang.key]
                self.newly_bound.discard(group.gang.key)

    def part_bound(self) -> list[objects.Pod]:
        """The unbound members of the gangs that have come to be bound in part."""
        groups = [self._by_key[key] for key in self.newly_bound]
        self.newly_bound.clear()
        counts = ((group, self.count(group)) for group in groups)
        return [group.members[uid].pod for group, count in counts if count.partial for uid in count.unbound]

    def describe(self, uid: str, details: Details) -> None:
        if (group := self._by_member.get(uid)) and group.details != details:
            group.details, self.changed[group.gang.key] = details, group

    def together(self, uid: str) -> Group | None:
        """None for a pod that is placed alone."""
        group = self._by_member.get(uid)
        held = group and group.attempt and uid in group.attempt.members
        return group if group and (held or uid in self.count(group).together) else None

    def count(self, group: Group) -> Count:
        details = group.details or Details()
        members = {uid: member for uid, member in group.members.items() if uid not in self._cache.evicted}
        size = details.size or max(member.size for member in group.members.values())
        if details.leader_first or gangs.is_exclusive(next(iter(group.members.values())).pod.metadata):
            members = {
                uid: member for uid, member in members.items() if not gangs.is_leader(member.pod.metadata)
            }
            size -= 1
        bound, unbound, others = list[str](), list[str](), 0
        for uid, member in members.items():
            spec = member.pod.spec
            if not member.has_gpu:  # another scheduler of gangs would wait for ours
                others += bool(spec.node_name) or spec.scheduler_name not in _DEFAULT_SCHEDULERS
            else:
                (bound if spec.node_name or (member.next and self._cache.has_place(uid)) else unbound).append(
                    uid
                )
        need = size - len(bound) - others
        if group.gang.source and not (group.gang.size or details.size):
            need = max(len(unbound), 1)  # until its PodGroup has been read
        elif size == 1:
            need = 0
        if need > len(unbound) and len(unbound) + details.succeeded >= need:
            need = len(unbound)
        # A release without gangs writes no `next`.
        following, waiting = {members[uid].next for uid in bound}, set(unbound)
        partial = group.partial = need > 0 and bool(
            (group.partial and bound)
            or following & waiting
            or (waiting and group.gang.native and "" in following)
        )
        return Count(size, bound, unbound, others, max(need, 0) if partial or not bound else 0, partial)
