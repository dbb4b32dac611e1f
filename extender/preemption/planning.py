"""Makes room for a waiting pod or gang, over all nodes: by guarantee, by priority, or within its own team."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from extender.allocator import gang_placement, queues, snapshots
from extender.cache import reservations
from extender.framework import node_arrays, pod_info, pod_requests
from extender.preemption import disruption_budgets, eligibility, victims
from gpuslice.api import objects

Budgets = Sequence[disruption_budgets.Budget]

_OVERDUE_SECONDS = 60  # a pod that has not ended this long after its grace period may never do so
_LIKELY = 4


class Job(NamedTuple):
    """A pod that waits alone, or the waiting members of a gang."""

    name: str  # for people
    members: Sequence[gang_placement.Member]
    need: int
    guaranteed: bool

    @property
    def pod(self) -> objects.Pod:
        """Its member of the lowest priority."""
        return min((member.request.pod for member in self.members), key=lambda pod: pod.spec.priority)

    @property
    def uids(self) -> frozenset[str]:
        return frozenset(member.uid for member in self.members)

    @property
    def may_evict(self) -> bool:
        return all(member.request.pod.spec.preemption_policy != "Never" for member in self.members)

    @property
    def likeness(self) -> tuple[object, ...]:
        alike = frozenset(member.likeness for member in self.members)
        return self.pod.metadata.namespace, self.pod.spec.priority, self.may_evict, self.need, alike


class Preemption(NamedTuple):
    job: Job
    plans: list[tuple[objects.Pod, victims.Plan]]  # for each member, with the victims of all
    victims: dict[str, pod_info.Claim]
    reasons: dict[str, str]  # by the victim's UID


class Cluster:
    """A fork as it will be once the pods that are ending have gone. `now` is in seconds since 1970."""

    def __init__(
        self,
        fork: snapshots.Snapshot,
        reserved: Mapping[str, reservations.Kind],
        evicted: Collection[str],
        now: float,
    ) -> None:
        self.ending = {
            uid: claim
            for uid, claim in fork.ledger.claims.items()
            if not claim.lingering
            and (now < claim.ends_by + _OVERDUE_SECONDS if claim.ending else uid in evicted)
        }
        self.snapshot, self.now = fork.remove(*self.ending), now
        # Like an assumed pod, one that is stuck can be neither evicted nor waited for.
        stuck = (uid for uid, claim in fork.ledger.claims.items() if claim.ending)
        self.reserved = {**reserved, **dict.fromkeys(stuck, reservations.Kind.ASSUMED)}

    def assume(self, after: snapshots.Snapshot) -> None:
        """Goes on from a plan. The pods that it has placed do not run yet, so they stay where they are."""
        new = after.ledger.claims.keys() - self.snapshot.ledger.claims.keys()
        self.ending |= {
            uid: claim for uid, claim in self.snapshot.ledger.claims.items() if uid not in after.ledger.claims
        }
        self.snapshot, self.reserved = (
            after,
            {**self.reserved, **dict.fromkeys(new, reservations.Kind.ASSUMED)},
        )

    def leaving(self, nodes: Collection[str], request: pod_requests.Request) -> dict[str, pod_info.Claim]:
        """The ending pods that it may have to wait for: for their room, or for its team's quota."""
        return {
            uid: claim
            for uid, claim in self.ending.items()
            if claim.node in nodes or (claim.cards and self.is_of_own_team(claim, request))
        }

    def is_of_own_team(self, claim: pod_info.Claim, request: pod_requests.Request) -> bool:
        if not request.queue.name:
            return claim.namespace == request.pod.metadata.namespace
        return self.snapshot.accounts.queue_of(claim.namespace) is request.queue

    def rules(self, job: Job, *, recalls: bool) -> eligibility.Rules:
        return eligibility.Rules(
            self.snapshot, job.pod, self.reserved, self.now, reclaims=job.guaranteed, recalls=recalls
        )


def plan(cluster: Cluster, job: Job, budgets: Callable[[], Budgets]) -> Preemption | None:
    """`budgets` is called only if there is a pod that might be evicted."""
    kept = cluster.snapshot.kept
    rules = cluster.rules(job, recalls=bool(kept and kept.members & job.uids))
    evictable = [uid for uid, claim in rules.claims.items() if claim.cards and rules.level(uid) is not None]
    if not (job.may_evict and evictable):
        return None
    if job.need > 1 and not _could_fit(cluster.snapshot.fork().remove(*evictable), job):
        return None
    search = _Search(cluster, job, rules, evictable, budgets())
    for rules.strict in (True, False) if job.guaranteed else (True,):
        if found := search.run(cluster.snapshot):
            return search.with_fewer(found) if job.need > 1 else found
    return None


def blocking_budgets(cluster: Cluster, job: Job, budgets: Budgets) -> Budgets:
    """Those without which the job could evict its way in."""
    if not budgets or plan(cluster, job, lambda: budgets) or not (found := plan(cluster, job, tuple)):
        return []
    return disruption_budgets.blocking(budgets, list(found.victims.values()))


def _demand(
    snapshot: snapshots.Snapshot, request: pod_requests.Request
) -> pod_requests.Demand | pod_requests.Unplaceable:
    try:
        return snapshot.within_quota(request).demand
    except (pod_requests.OverQuota, pod_requests.OverLimit) as error:
        return error


def _could_fit(emptied: snapshots.Snapshot, job: Job) -> bool:
    try:
        return gang_placement.most_that_fit(emptied, job.members) >= job.need
    except pod_requests.Unplaceable:
        return False


class _Search:
    def __init__(
        self, cluster: Cluster, job: Job, rules: eligibility.Rules, evictable: Sequence[str], budgets: Budgets
    ) -> None:
        self._cluster, self._job, self._rules, self._budgets = cluster, job, rules, budgets
        self._evictable = evictable
        self._nodes = {rules.claims[uid].node for uid in evictable}
        self._last: tuple[float, ...] = ()  # the merit of the plan for the member before

    def run(self, start: snapshots.Snapshot) -> Preemption | None:
        self._last = ()
        outcome = gang_placement.place_all(start, self._job.members, self._job.need, self.clear)
        return self.finish(outcome.trial, outcome.choices) if outcome.choices and outcome.trial else None

    def with_fewer(self, found: Preemption) -> Preemption:
        """Member by member, small victims look as good as a large one that would make room for several."""
        rules, trial = self._rules, self._cluster.snapshot.fork()
        highest = max((rules.level(uid) or 0 for uid in found.victims), default=0)
        least = min((claim.memory_mib for claim in found.victims.values()), default=math.inf)
        larger = [
            uid
            for uid in self._best_first
            if rules.claims[uid].memory_mib > least and (rules.level(uid) or 0) <= highest
        ]
        for uid in sorted(larger, key=lambda uid: -rules.claims[uid].memory_mib)[: len(found.victims) - 1]:
            self._note_taken(trial)
            if not _could_fit(trial, self._job) and victims.allowed(rules, [uid], self._budgets):
                trial.remove(*rules.with_gangs([uid]))
        other = self.run(trial) if larger else None
        return other if other and len(other.victims) < len(found.victims) else found

    def clear(
        self, trial: snapshots.Snapshot, request: pod_requests.Request, rows: node_arrays.Indexes
    ) -> bool:
        """First gets within its quota and limit, and then finds room."""
        self._note_taken(trial)
        if not (demand := self._within_quota(trial, request)):
            return False
        if trial.best_node(demand, trial.with_extended(request.pod, rows), quick=True):
            return True
        if self._job.guaranteed:
            accounts, queue = trial.accounts, request.queue
            demand = accounts.within(demand, queue, accounts.guarantee(queue), queues.Usage())
        names, rows = trial.ledger.fleet().names, trial.with_extended(request.pod, rows, set(self._evictable))
        nodes = self._nodes.intersection(names[row] for row in rows.tolist())
        # The next member is mostly served as well by one of a few nodes, which spares a search of all.
        likely = (self._rules.claims[uid].node for uid in self._best_first if uid in trial.ledger.claims)
        few = set(itertools.islice((node for node in likely if node in nodes), _LIKELY)) if self._last else ()
        found = self._choose(trial, request, demand, few)
        if not found or self._merit(found) > self._last:
            found = self._choose(trial, request, demand, nodes)
        if found:
            self._last = self._merit(found)
            row = trial.ledger.fleet().rows([found.choice.node])
            self._free_extended(trial, request.pod, found.choice.node)
            if not trial.best_node(demand, row, quick=True):
                self._note_taken(trial)
                if victims.allowed(self._rules, found.victims, self._budgets):
                    trial.remove(*found.victims, *found.leaving)
        return bool(found)

    def _free_extended(self, trial: snapshots.Snapshot, pod: objects.Pod, node: str) -> None:
        """Takes away holders of the other device plugins' resources that the pod needs too."""
        rules, row = self._rules, trial.ledger.fleet().rows([node])
        for uid in [uid for uid, claim in trial.ledger.pods_on(node).items() if claim.extended]:
            self._note_taken(trial)
            lacking = not trial.with_extended(pod, row).size
            if lacking and rules.level(uid) is not None and victims.allowed(rules, [uid], self._budgets):
                trial.remove(*rules.with_gangs([uid]))

    def _choose(
        self,
        trial: snapshots.Snapshot,
        request: pod_requests.Request,
        demand: pod_requests.Demand,
        nodes: Collection[str],
    ) -> victims.Plan | None:
        by_node, reserved = dict.fromkeys(nodes, ()), self._cluster.reserved
        scenes = victims.candidates(trial, request.pod, by_node, reserved, self._rules)
        return victims.choose(demand, scenes, trial.policies(), self._budgets, with_host=True)

    def _merit(self, plan: victims.Plan) -> tuple[float, ...]:
        """Lower is better. It leaves out the victims' age."""
        highest = max((self._rules.level(uid) or 0 for uid in plan.victims), default=-math.inf)
        return highest, *self._rules.preference(plan.victims)[:-1]

    @functools.cached_property
    def _best_first(self) -> list[str]:
        return sorted(self._evictable, key=lambda uid: self._rules.preference([uid]))

    def finish(self, trial: snapshots.Snapshot, choices: Mapping[str, pod_info.Choice]) -> Preemption | None:
        """Spares the victims that later ones have made needless."""
        rules, members = self._rules, [member for member in self._job.members if member.uid in choices]
        self._note_taken(trial)
        groups = {frozenset(rules.with_gangs([uid])) for uid in rules.taken}
        for group in sorted(map(sorted, groups), key=rules.preference, reverse=True):
            for uid in group:
                trial.ledger.book(uid, rules.claims[uid])
            if not self._holds(trial, members, {rules.claims[uid].node for uid in group}):
                trial.remove(*group)
        self._note_taken(trial)
        accounts, queue = trial.accounts, members[0].request.queue
        reclaims = self._job.guaranteed and any(
            rules.level(uid) == eligibility.BORROWER for uid in rules.taken
        )
        if reclaims and queues.over(accounts.used(queue), accounts.guarantee(queue)):
            return None  # on the cards that it got, it counts for more
        leaving = self._cluster.leaving({choice.node for choice in choices.values()}, members[0].request)
        going: dict[str, pod_info.Claim] = {}
        for uid in rules.taken:
            (leaving if rules.reserved.get(uid) is reservations.Kind.NOMINATED else going)[uid] = (
                rules.claims[uid]
            )
        plans = [
            (member.request.pod, victims.Plan(choices[member.uid], going, leaving)) for member in members
        ]
        return Preemption(self._job, plans, going, {uid: rules.why(uid) for uid in going})

    def _holds(
        self, trial: snapshots.Snapshot, members: Sequence[gang_placement.Member], nodes: set[str]
    ) -> bool:
        ledger = trial.ledger
        for member in members:
            if (claim := ledger.claims[member.uid]).node in nodes:
                hosts = zip(*(other.host for other in ledger.pods_on(claim.node).values()), strict=True)
                totals = zip(claim.host, map(sum, hosts), ledger.nodes[claim.node].host, strict=True)
                if not ledger.is_sound(member.uid) or any(own and used > has for own, used, has in totals):
                    return False
                if not trial.with_extended(member.request.pod, ledger.fleet().rows([claim.node])).size:
                    return False
        last = members[-1]
        claim = ledger.claims[last.uid]
        try:
            trial.remove(last.uid).check_quota(claim, last.request)
        except pod_requests.Unplaceable:
            return False
        finally:
            ledger.book(last.uid, claim)
        return True

    def _note_taken(self, trial: snapshots.Snapshot) -> None:
        self._rules.taken = sorted(self._rules.claims.keys() - trial.ledger.claims.keys())

    def _within_quota(
        self, trial: snapshots.Snapshot, request: pod_requests.Request
    ) -> pod_requests.Demand | None:
        """Displaces pods of its own team: those of the lowest priority, and one alone if that will do."""
        rules, priority = self._rules, self._job.pod.spec.priority
        while isinstance(found := _demand(trial, request), pod_requests.Unplaceable):
            own = [
                uid
                for uid in self._evictable
                if (claim := trial.ledger.claims.get(uid))
                and claim.priority < priority
                and self._cluster.is_of_own_team(claim, request)
                and (
                    claim.namespace == request.pod.metadata.namespace
                    or isinstance(found, pod_requests.OverLimit)
                )
                and victims.allowed(rules, [uid], self._budgets)
            ]
            if not own:
                return None
            lowest = min(rules.claims[uid].priority for uid in own)
            own = [uid for uid in own if rules.claims[uid].priority == lowest]
            own.sort(key=lambda uid: (rules.claims[uid].memory_mib, rules.preference([uid])))
            by_size = {rules.claims[uid].memory_mib: uid for uid in reversed(own)}
            for uid in reversed(by_size.values()):  # the smallest that is enough, or else the largest
                going = rules.with_gangs([uid])
                without = trial.fork().remove(*going)
                if not isinstance(_demand(without, request), pod_requests.Unplaceable):
                    break
            self._note_taken(trial.remove(*going))
        return found
