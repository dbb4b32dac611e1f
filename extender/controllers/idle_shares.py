"""Warns the pods whose shares have been idle for too long, and evicts them where their policy says so."""

import collections
import datetime
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from extender.cache import reservations
from extender.framework import pod_info
from extender.preemption import disruption_budgets, planning
from extender.scheduler import cycle
from gpuslice.api import disruptions, names, objects, usage_reports
from gpuslice.k8s import evictions, informer, kube
from gpuslice.server import loops
from gpuslice.text import units
from policies.api import policy_set, schema

log = logging.getLogger(__name__)

WARNED, EVICTED, DETACHED = "ShareIdle", "EvictedIdle", "DetachedIdle"

_TICK_SECONDS, _LONGEST_ROUND_SECONDS = 1.0, 30.0
_LONGEST_NOTICE_SECONDS = 900
_FRESH_SECONDS = 75  # an agent reports at least once a minute


class _Idle(NamedTuple):
    uid: str
    claim: pod_info.Claim
    since: int
    policy: str
    rule: schema.Idle
    reported: float  # when its agent last said so

    @property
    def notice_seconds(self) -> int:
        return min(self.rule.for_ // 2, _LONGEST_NOTICE_SECONDS) if self.rule.action == "evict" else 0

    @property
    def user(self) -> objects.Metadata:
        """The pod that has the share, which for an attach pod is its target."""
        target = self.claim.attachment
        return objects.Metadata(
            target.pod if target else self.claim.name,
            self.claim.namespace,
            target.uid if target else self.uid,
        )

    def text(self, now: float) -> str:
        size, lasted = units.format_mib(self.claim.memory_mib), units.format_seconds(int(now - self.since))
        which = "attached share" if self.claim.attachment else "share"
        return f"The pod's {which} of {size} has used under {self.rule.below}% of its compute for {lasted}"


class Controller:
    """A replica that takes over warns again, and gives the whole notice again."""

    def __init__(
        self,
        api: kube.Client,
        namespace: str,
        scheduler: cycle.Scheduler,
        policies: Callable[[], policy_set.PolicySet],
        evictor: evictions.Evictor,
        active: Callable[[], bool],
        budgets: Callable[[], planning.Budgets],
    ) -> None:
        self._api, self._scheduler, self._policies, self._budgets = api, scheduler, policies, budgets
        self._evictor, self._active, self._leases = evictor, active, usage_reports.leases(namespace)
        self._warned: dict[tuple[str, int, schema.Idle], float] = {}  # when
        self._last_round = 0.0
        self._stuck: set[tuple[str, int, schema.Idle]] = set()  # whose eviction has been refused

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("looking for idle shares", self._tick, stopped, _TICK_SECONDS).start()

    def step(self, now: float) -> None:
        """`now` is in seconds since 1970."""
        held = {
            uid: claim
            for uid, claim, kind in self._scheduler.allocations()
            if kind in (None, reservations.Kind.ATTACHED) and not (claim.ending or claim.lingering)
        }
        idle = {_key(one): one for one in self._idle(held, now) if not self._evictor.has_evicted(one.uid)}
        self._warned = {key: at for key, at in self._warned.items() if key in idle}
        self._stuck &= idle.keys()
        due = collections.defaultdict(list)
        for key, one in sorted(idle.items(), key=lambda pair: pair[1].since):
            if key not in self._warned and now >= one.since + one.rule.for_ - one.notice_seconds:
                self._warn(one, now)
            elif (
                one.rule.action == "evict"
                and key in self._warned
                and min(now, one.reported) >= self._warned[key] + one.notice_seconds
            ):
                due[one.claim.gang or one.uid].append(one)
        sizes = collections.Counter(claim.gang or uid for uid, claim in held.items())
        for name, members in due.items():
            if len(members) == sizes[name]:  # a gang goes whole
                self._evict(members, now)

    def _tick(self) -> None:
        """A round lists every node's Lease, so rounds are as rare as the shortest rule allows."""
        shortest = [policy.idle.for_ for policy in self._policies().placements if policy.idle]
        pause = min(min(shortest, default=0) / 10, _LONGEST_ROUND_SECONDS)
        if shortest and time.monotonic() >= self._last_round + pause:
            self._last_round = time.monotonic()
            if self._active():
                self.step(time.time())

    def _idle(self, held: Mapping[str, pod_info.Claim], now: float) -> Iterator[_Idle]:
        moment, policies = datetime.datetime.fromtimestamp(now, datetime.UTC), self._policies()
        measured, uses = dict[tuple[str, str], float](), collections.defaultdict(list)
        for lease in informer.list_all(
            self._api, self._leases, usage_reports.Lease, {"labelSelector": names.USAGE}
        ):
            usage, node = lease.usage(moment, _FRESH_SECONDS) or usage_reports.Usage(), lease.metadata.name
            renewed = (lease.spec.renew_time or moment).timestamp()
            measured.update({(node, uuid): renewed for uuid in usage.cards})
            for use in usage.containers:
                uses[node, use.uid].append(use)  # an agent speaks only for its own node
        for uid, claim in held.items():
            to, cards = claim.attachment, claim.cards or {}
            its = uses[claim.node, to.uid if to else uid]
            its = [use for use in its if use.container == to.container and use.uuid in cards] if to else its
            if not (
                its
                and all(use.idle_since for use in its)
                and all((claim.node, uuid) in measured for uuid in cards)
            ):
                continue
            try:
                policy = policies.placement_for(claim.namespace, to.labels if to else dict(claim.labels))
            except policy_set.UnknownNamespace:
                continue
            if policy.idle:
                reported = min((measured[claim.node, uuid] for uuid in cards), default=0)
                yield _Idle(
                    uid, claim, max(use.idle_since for use in its), policy.name, policy.idle, reported
                )

    def _warn(self, one: _Idle, now: float) -> None:
        fate = "detaches it" if one.claim.attachment else "evicts the pod"
        if one.rule.action != "evict":
            then = "If it is no longer needed, give it back"
        elif annotation := disruptions.protection(self._read(one)):
            then = f"Policy {one.policy!r} would act on that, but the pod has the annotation {annotation}"
        else:
            notice = units.format_seconds(one.notice_seconds)
            then = f"Unless it is used, policy {one.policy!r} {fate} in {notice}"
        if self._api.try_event("Pod", one.user, WARNED, f"{one.text(now)}. {then}", names.EXTENDER):
            self._warned[_key(one)] = now

    def _evict(self, members: Sequence[_Idle], now: float) -> None:
        counted = 0
        try:
            # A dry run judges each pod alone, and a gang must not lose only some.
            claims = [one.claim for one in members]
            for budget in disruption_budgets.blocking(self._budgets(), claims) if claims[1:] else ():
                raise evictions.Withheld(budget.obstacle)
            # An attach pod is protected by its target's annotations.
            pods = [
                msgspec.structs.replace(self._read(one), name=one.claim.name, uid=one.uid) for one in members
            ]
            self._evictor.admit(pods)
            counted = len(pods)
            for one, pod in zip(members, pods, strict=True):
                fate, reason = (
                    ("detaches it", DETACHED) if one.claim.attachment else ("evicts the pod", EVICTED)
                )
                message = f"{one.text(now)}, so policy {one.policy!r} {fate}"
                self._evictor.evict(evictions.Eviction(pod, reason, message))
                counted -= 1
                if one.claim.attachment:
                    self._api.try_event("Pod", one.user, reason, message, names.EXTENDER)
        except (evictions.Withheld, kube.ApiError) as error:
            for _ in range(counted):
                self._evictor.uncount()
            if _key(members[0]) not in self._stuck:
                self._stuck.add(_key(members[0]))
                log.warning("an idle pod stays for now: %s", error, extra={"uid": members[0].uid})

    def _read(self, one: _Idle) -> objects.Metadata:
        return (self._api.find(kube.pod_path(one.user), objects.Object) or objects.Object(one.user)).metadata


def _key(one: _Idle) -> tuple[str, int, schema.Idle]:
    return one.uid, one.since, one.rule
