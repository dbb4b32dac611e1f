"""The scheduling cycle: filter reserves cards for a pod, and bind checks them once more.

`Scheduler` owns all of the extender's state. Each public method is one step under its lock, and none does
I/O or reads a clock, so any order of calls and watch events can be replayed in a test.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import cachetools

from extender.allocator import messages, quotas, snapshots
from extender.cache import reservations
from extender.framework import pod_info, pod_requests
from extender.preemption import disruption_budgets, victims
from extender.scheduler import unschedulable
from gpuslice.api import names, objects, reasons, records
from policies.api import policy_set

Kind = reservations.Kind

HOLD_SECONDS = 30.0  # for which an assumed pod keeps its cards
# Between filter and bind, kube-scheduler by default waits this long for volumes, and for ResourceClaims.
PRE_BIND_SECONDS = 600.0
# The API server gives up on a request after 60 s. Until then an unanswered Binding may still take effect.
DOUBT_SECONDS = 70.0
TURN_SECONDS = 10.0  # for which freed room is kept for the waiting pod whose turn it is
# A pod whose search gave up gets only short ones for this long, since other pods wait while it is searched.
SEARCH_PAUSE_SECONDS = 300.0
TOP_SCORE = 10
MOST_LEARNED = 20_000


class Refusal(Exception):
    """A bind that must not happen. The scheduler tries the pod again."""


class NotReserved(Refusal):
    """Filter has not passed the pod, or too long ago."""


class Verdict(NamedTuple):
    nodes: list[str]
    refused: dict[str, str]


class Scheduler:
    """Methods that take a `request` use it in place of resolving the pod's policy again."""

    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self._lock = threading.RLock()
        self._live = snapshots.Snapshot(policies)
        self._ledger = self._live.ledger
        self._reservations = reservations.Reservations(self._ledger)
        self._waiting: dict[str, unschedulable.WaitingPod] = {}
        # Unbound pods that the forecast has counted. No watch event ends one that was gone before its filter.
        self._learned = cachetools.FIFOCache[str, bool](MOST_LEARNED)
        # Creation times are in whole seconds, so the order in which pods were first seen breaks ties.
        self._arrivals = cachetools.FIFOCache[str, int](MOST_LEARNED)
        self._serial = itertools.count()
        self._to_wake: dict[str, objects.Pod] = {}  # whose turn it is, until kube-scheduler has been told
        self._turns: dict[str, unschedulable.WaitingPod] = {}  # served, until filter is asked about them
        self._gave_up = cachetools.FIFOCache[str, float](MOST_LEARNED)  # by UID, when a search last did
        # The first release's names for these. gpuslice's own code uses the methods below.
        self.lock, self.planner, self.ledger = self._lock, self._live, self._ledger

    # What the watches report

    def put_pod(self, pod: objects.Pod) -> None:
        uid = pod.metadata.uid
        if not pod.spec.node_name and not pod.finished:
            with self._lock:
                self._rank(pod)
                if nomination := pod.record(records.Nomination):
                    self._reservations.nominate(pod, nomination)
            return
        claim = pod_info.of_bound(pod)
        with self._lock:
            if claim and claim.cards and uid not in self._learned and not self._has_place(uid):
                self._live.learn(pod)  # which is how a restart learns the demand again
            self._forget(uid)
            if claim:
                self._ledger.book(uid, claim)
            else:
                self._ledger.release(uid)

    def remove_pod(self, pod: objects.Object) -> None:
        with self._lock:
            if not self._reservations.get(pod.metadata.uid, Kind.ATTACHED):
                self._forget(pod.metadata.uid)
                self._ledger.release(pod.metadata.uid)

    def put_attach_pod(self, pod: objects.Pod) -> None:
        """Attach pods have a watch of their own, since the watch of all pods leaves out finished ones."""
        with self._lock:
            if pod.released:
                self.remove_attach_pod(pod)
            elif claim := pod_info.of_bound(pod):
                self.put_pod(pod)
                self._reservations.add(
                    reservations.Reservation(pod, math.inf, kind=Kind.ATTACHED, claim=claim)
                )

    def remove_attach_pod(self, pod: objects.Object) -> None:
        with self._lock:
            self._reservations.end(pod.metadata.uid, Kind.ATTACHED)
            self.remove_pod(pod)

    def put_node(self, node: objects.Node) -> None:
        with self._lock:
            self._ledger.put_node(node)

    def remove_node(self, node: objects.Object) -> None:
        with self._lock:
            self._ledger.remove_node(node)

    # What kube-scheduler asks

    def resolve(self, pod: objects.Pod) -> pod_requests.Request:
        """The pod under its policy. It needs no lock, since policies are immutable. Raises `Unplaceable`."""
        return self._live.resolve(pod)

    def filter(
        self, pod: objects.Pod, nodes: Sequence[str], now: float, request: pod_requests.Request | None = None
    ) -> Verdict:
        uid = pod.metadata.uid
        if names.PLACEHOLDER in pod.metadata.labels and not pod.gpu_containers:
            return Verdict(
                [], dict.fromkeys(nodes, "this pod only asks an autoscaler for a node, and never runs")
            )
        with self._lock:
            policies = self._live.policies()
            # 1. A pod that may already be bound stays where it is: placing it again would free room in use.
            if node := self._possibly_bound_to(uid):
                verdict, code = _only(node, nodes), "other"
            else:
                # 2. Undo the pod's last cycle.
                self._reservations.end(uid, Kind.ASSUMED)
                waited = self._waiting.pop(uid, None) or self._turns.pop(uid, None)
                self._to_wake.pop(uid, None)
                # 3. Room that has come free goes first to the waiting pods that are ahead of this one.
                self._serve_waiting(now, self._rank(pod))
                try:
                    # 4. Work out what it needs, under its policy and quota.
                    request = self._live.resolve(pod, request)
                    self._learn(request)
                    snapshot = self._snapshot_for(uid)
                    request = snapshot.within_quota(request)
                    # 5. Choose the node.
                    quick = now < self._gave_up.get(uid, -math.inf) + SEARCH_PAUSE_SECONDS
                    # Nothing is reserved while kube-scheduler picks among nodes, which could cost the turn.
                    pick = bool(waited and (self._waiting or self._turns))
                    verdict, code = _choose_nodes(snapshot, request, nodes, quick=quick, pick=pick)
                    if not verdict.nodes and self._take_back_turns(request, nodes):
                        snapshot = self._snapshot_for(uid)
                        verdict, code = _choose_nodes(snapshot, request, nodes, quick=quick, pick=True)
                    if code == reasons.Reason.TOO_COMPLEX.code and not quick:
                        self._gave_up[uid] = now
                    # 6. Choose its cards, and reserve them until bind.
                    if verdict.nodes:
                        self._assume(snapshot, request, verdict.nodes, now)
                except pod_requests.Unplaceable as error:
                    verdict, code = Verdict([], dict.fromkeys(nodes, str(error))), error.code
            # 7. A pod that was refused waits until there is room.
            if not verdict.nodes:
                rows, state = self._ledger.fleet().rows(nodes), (self._ledger.room_version, policies)
                self._waiting[uid] = unschedulable.WaitingPod(pod, code, now, rows, state, self._rank(pod))
            return verdict

    def explain(
        self, pod: objects.Pod, refused: Mapping[str, str], request: pod_requests.Request | None = None
    ) -> dict[str, str]:
        """Of the nodes that filter refused, the nearest one, with figures and names added to its reason."""
        with self._lock:
            return messages.short_form(self._snapshot_for(pod.metadata.uid), pod, refused, request)

    def prioritize(
        self, pod: objects.Pod, nodes: Sequence[str], request: pod_requests.Request | None = None
    ) -> list[int]:
        """Only the best node scores: with graded scores, kube-scheduler's own would undo the packing."""
        with self._lock:
            snapshot = self._snapshot_for(pod.metadata.uid)
            try:
                best = snapshot.evaluate(snapshot.demand(pod, request), nodes).best()
            except pod_requests.Unplaceable:
                best = None
        return [TOP_SCORE if node == best else 0 for node in nodes]

    def begin_bind(self, uid: str, node: str, now: float) -> tuple[objects.Pod, pod_info.Choice]:
        """Checks the placement once more, and keeps it until the outcome is known. `end_bind` must follow."""
        with self._lock:
            assumed = self._reservations.get(uid, Kind.ASSUMED)
            if assumed is None:
                raise NotReserved("the pod is already bound or gone, or its reservation has expired")
            if not assumed.sent and not self._still_holds(assumed, node):
                assumed = self._assume_again(assumed.pod, node, now)
            if assumed.choice is None or assumed.choice.node != node:
                raise Refusal(f"an earlier Binding to another node than {node} may still take effect")
            assumed.sent = True
            assumed.unanswered += 1
            assumed.expires = now + DOUBT_SECONDS
            return assumed.pod, assumed.choice

    def end_bind(self, uid: str, *, rejected: bool) -> None:
        """`rejected` means that this Binding certainly changed nothing."""
        with self._lock:
            if rejected and (assumed := self._reservations.get(uid, Kind.ASSUMED)):
                assumed.unanswered -= 1
                if not assumed.unanswered:
                    self._reservations.end(uid, Kind.ASSUMED)

    # Preemption

    def may_preempt(self, pod: objects.Pod) -> bool:
        """Not while the victims of its last preemption are still ending."""
        uid = pod.metadata.uid
        with self._lock:
            return (
                min(self._ledger.priorities, default=pod.spec.priority) < pod.spec.priority
                and pod.spec.preemption_policy != "Never"
                and uid in self._waiting
                and (not self._counts_as_nominated(uid) or self._ledger.is_sound(uid))
            )

    def preemption_candidates(
        self, pod: objects.Pod, victims_by_node: Mapping[str, Sequence[str]]
    ) -> tuple[pod_requests.Demand, list[victims.Candidate]]:
        """Copies of these nodes, with kube-scheduler's own victims. Raises `Unplaceable`."""
        with self._lock:
            demand, reserved = self._live.demand(pod), self._reservations.kinds()
            fork = self._live.fork(victims_by_node).remove(pod.metadata.uid)
        return demand, list(victims.candidates(fork, pod, victims_by_node, reserved))

    def plan_preemption(
        self,
        pod: objects.Pod,
        victims_by_node: Mapping[str, Sequence[str]],
        budgets: Sequence[disruption_budgets.Budget],
    ) -> victims.Plan | None:
        """The best plan on these nodes. The search is slow, so it runs without the lock."""
        try:
            demand, candidates = self.preemption_candidates(pod, victims_by_node)
        except pod_requests.Unplaceable:
            return None
        return victims.choose(demand, candidates, self._live.policies(), budgets)

    def nominate(self, pod: objects.Pod, nomination: records.Nomination, plan: victims.Plan) -> bool:
        """Reserves the plan's cards. False if the pod has a place by now, or the plan no longer works."""
        uid = pod.metadata.uid
        with self._lock:
            if self._has_place(uid):
                return False
            self._reservations.end(uid, Kind.NOMINATED)
            trial = self._live.fork([nomination.node]).remove(*plan.victims, *plan.leaving)
            claim = pod_info.of_placed(pod, *plan.choice)
            try:
                quotas.check(claim, trial.resolve(pod).policy, trial.ledger)
            except pod_requests.Unplaceable:
                return False
            trial.ledger.book(uid, claim)
            if not trial.ledger.is_sound(uid) or not self._reservations.nominate(pod, nomination):
                return False
            for displaced in plan.leaving:
                self._reservations.end(displaced, Kind.NOMINATED)
            return True

    def is_nominated(self, uid: str) -> bool:
        with self._lock:
            return self._reservations.get(uid, Kind.NOMINATED) is not None

    def end_nomination(self, uid: str) -> None:
        with self._lock:
            self._reservations.end(uid, Kind.NOMINATED)

    # Housekeeping

    def expire(self, now: float, kind: Kind = Kind.ASSUMED) -> list[objects.Pod]:
        """Ends overdue reservations, but returns the pods whose Binding was sent: those need `settle`."""
        with self._lock:
            overdue = [found for found in self._reservations.of_kind(kind) if found.expires <= now]
            for reservation in overdue:
                if not reservation.sent:
                    self._reservations.end(reservation.pod.metadata.uid, kind)
            return [reservation.pod for reservation in overdue if reservation.sent]

    def settle(self, uid: str, live: objects.Pod | None, asked_at: float) -> None:
        """Finds out whether a Binding took effect, from the pod of that name as the API server had it."""
        with self._lock:
            assumed = self._reservations.get(uid, Kind.ASSUMED)
            if assumed is None or assumed.expires > asked_at:
                return
            if live and live.metadata.uid == uid and pod_info.of_bound(live):
                assumed.expires = asked_at + HOLD_SECONDS  # the watch is behind, and will bring it
            else:
                self._reservations.end(uid, Kind.ASSUMED)

    def recount(self) -> None:
        """Counts the nodes that have changed, so that the next filter need not."""
        with self._lock:
            self._ledger.fleet()

    def pods_to_wake(self, now: float) -> Iterator[objects.Pod]:
        """Each waiting pod for which room is now reserved."""
        with self._lock:
            oldest = now - unschedulable.FORGET_SECONDS
            self._waiting = {uid: pod for uid, pod in self._waiting.items() if pod.refused_at >= oldest}
            self._serve_waiting(now)
            served = list(self._to_wake.items())
        for uid, pod in served:
            yield pod  # a caller that stops here is given the pod again next time
            with self._lock:
                if self._to_wake.get(uid) is pod:
                    del self._to_wake[uid]

    def orphaned_attach_pods(self) -> list[objects.Pod]:
        """Those that are deleted and whose node is gone, so that no agent will ever release them."""
        with self._lock:
            pods = [reservation.pod for reservation in self._reservations.of_kind(Kind.ATTACHED)]
            deleted = [pod for pod in pods if pod.in_use and pod.metadata.deletion_timestamp]
            return [pod for pod in deleted if pod.spec.node_name not in self._ledger.nodes]

    # Copies, for metrics and for offline tools

    def snapshot(self) -> snapshots.Snapshot:
        with self._lock:
            return self._live.fork()

    def allocations(self) -> list[tuple[str, pod_info.Claim, Kind | None]]:
        """Each pod that has cards: its UID, what it holds and, if that is only reserved, why."""
        with self._lock:
            claims, reserved = self._ledger.claims.copy(), self._reservations.kinds()
        return [(uid, claim, reserved.get(uid)) for uid, claim in claims.items() if claim.cards != {}]

    def waiting_reasons(self) -> dict[str, str]:
        """By UID, the code of what stops each waiting pod."""
        with self._lock:
            return {uid: waiting.reason for uid, waiting in self._waiting.items()}

    # The rest is called with the lock held

    def _learn(self, request: pod_requests.Request) -> None:
        if request.pod.metadata.uid not in self._learned:
            self._learned[request.pod.metadata.uid] = True
            self._live.forecast.observe(request.demand)

    def _rank(self, pod: objects.Pod) -> unschedulable.Rank:
        arrival = self._arrivals.setdefault(pod.metadata.uid, next(self._serial))
        return -pod.spec.priority, pod.metadata.creation_timestamp or "", arrival

    def _serve_waiting(self, now: float, ahead_of: unschedulable.Rank | None = None) -> None:
        """Reserves cards for the waiting pods that have come to fit: by priority, and then by age."""
        state, misfits = (self._ledger.room_version, self._live.policies()), set[object]()
        due = [
            waiting
            for waiting in self._waiting.values()
            if waiting.tried_under != state and (ahead_of is None or waiting.rank < ahead_of)
        ]
        for waiting in sorted(due, key=lambda waiting: waiting.rank):
            uid, waiting.tried_under = waiting.pod.metadata.uid, state
            snapshot = self._snapshot_for(uid)
            if not self._has_place(uid) and (node := waiting.node_with_room(snapshot, misfits)):
                with contextlib.suppress(pod_requests.Unplaceable):  # its cards come to more than its quota
                    request = snapshot.within_quota(snapshot.resolve(waiting.pod, waiting.request))
                    self._assume(snapshot, request, [node], now).expires = now + TURN_SECONDS
                    self._turns[uid], self._to_wake[uid] = self._waiting.pop(uid), waiting.pod

    def _take_back_turns(self, request: pod_requests.Request, nodes: Sequence[str]) -> bool:
        """Frees the room kept for pods behind this one, on a node where it then fits."""
        rank = self._rank(request.pod)
        behind = {
            uid: self._ledger.claims[uid].node
            for uid, waiting in self._turns.items()
            if waiting.rank > rank and self._has_place(uid) and not self._possibly_bound_to(uid)
        }
        if not (behind and (offered := sorted(set(behind.values()).intersection(nodes)))):
            return False
        node = self._live.fork(offered).remove(*behind).evaluate(request.demand, offered, quick=True).best()
        for uid in (uid for uid in behind if behind[uid] == node):
            self._reservations.end(uid, Kind.ASSUMED)
            self._waiting[uid] = self._turns.pop(uid)
            self._to_wake.pop(uid, None)
        return node is not None

    def _snapshot_for(self, uid: str) -> snapshots.Snapshot:
        """The cluster as this pod may use it: the room that a nomination keeps for it counts as free."""
        return self._live.fork().remove(uid) if self._counts_as_nominated(uid) else self._live

    def _assume(
        self, snapshot: snapshots.Snapshot, request: pod_requests.Request, nodes: Sequence[str], now: float
    ) -> reservations.Reservation:
        """Where kube-scheduler is still to pick among several nodes, the cards are chosen only at bind."""
        assumed = reservations.Reservation(request.pod, now + _seconds_until_bind(request.pod))
        if len(nodes) == 1 and (found := snapshot.allocation(request, nodes[0])):
            assumed.choice, assumed.claim = found
            assumed.basis = self._basis(nodes[0], request.policies)
        self._reservations.add(assumed)
        return assumed

    def _still_holds(self, assumed: reservations.Reservation, node: str) -> bool:
        unchanged = assumed.basis == self._basis(node, self._live.policies())
        return unchanged and self._ledger.is_sound(assumed.pod.metadata.uid)

    def _assume_again(self, pod: objects.Pod, node: str, now: float) -> reservations.Reservation:
        uid = pod.metadata.uid
        self._reservations.end(uid, Kind.ASSUMED)
        snapshot = self._snapshot_for(uid)
        try:
            assumed = self._assume(snapshot, snapshot.within_quota(snapshot.resolve(pod)), [node], now)
        except pod_requests.Unplaceable as error:
            raise Refusal(str(error)) from error
        if assumed.choice is None:
            self._reservations.end(uid, Kind.ASSUMED)
            raise Refusal(f"node {node} no longer has room for the pod")
        return assumed

    def _basis(self, node: str, policies: policy_set.PolicySet) -> tuple[object, ...]:
        return node, self._ledger.nodes.get(node), policies

    def _counts_as_nominated(self, uid: str) -> bool:
        reservation = self._reservations.counted(uid)
        return reservation is not None and reservation.kind is Kind.NOMINATED

    def _has_place(self, uid: str) -> bool:
        """Whether the pod is bound or assumed."""
        return uid in self._ledger.claims and not self._counts_as_nominated(uid)

    def _possibly_bound_to(self, uid: str) -> str | None:
        assumed = self._reservations.get(uid, Kind.ASSUMED)
        return (
            self._ledger.claims[uid].node if self._has_place(uid) and (not assumed or assumed.sent) else None
        )

    def _forget(self, uid: str) -> None:
        """The pod is bound or gone."""
        self._reservations.forget(uid)
        self._waiting.pop(uid, None)
        for known in (self._learned, self._arrivals, self._turns, self._to_wake, self._gave_up):
            known.pop(uid, None)


def _only(node: str, offered: Sequence[str]) -> Verdict:
    if node in offered:
        return Verdict([node], {})
    return Verdict([], dict.fromkeys(offered, f"the pod is being bound to {node}"))


def _choose_nodes(
    snapshot: snapshots.Snapshot,
    request: pod_requests.Request,
    nodes: Sequence[str],
    *,
    quick: bool,
    pick: bool,
) -> tuple[Verdict, str]:
    """The best node or, unless it must `pick`, all for kube-scheduler to weigh. A refusal has a code."""
    demand, tainted = request.demand, snapshot.ledger.discouraged
    has_preferences = _has_preferences(request.pod) or bool(tainted and not tainted.isdisjoint(nodes))
    has_preferences &= not pick
    if not (has_preferences or quick) and (node := snapshot.best_if_offered(demand, nodes)):
        return Verdict([node], {}), ""
    evaluation = snapshot.evaluate(demand, nodes, quick=quick)
    if (best := evaluation.best()) is None:
        refused = {node: reason.value for node, reason in evaluation.explain().items()}
        nearest = reasons.nearest(refused.values())
        return Verdict([], refused), nearest.code if nearest else "other"
    if has_preferences or not (demand.parts or evaluation.all_have_cards()):
        return Verdict(evaluation.feasible(), {}), ""
    return Verdict([best], {}), ""


def _seconds_until_bind(pod: objects.Pod) -> float:
    has_volumes = any(volume.persistent_volume_claim or volume.ephemeral for volume in pod.spec.volumes)
    return HOLD_SECONDS + PRE_BIND_SECONDS * (has_volumes + bool(pod.spec.resource_claims))


def _has_preferences(pod: objects.Pod) -> bool:
    """Whether the pod has a preferred affinity or spread, which only kube-scheduler can weigh."""
    spec = pod.spec
    return any(
        affinity.get("preferredDuringSchedulingIgnoredDuringExecution") for affinity in spec.affinity.values()
    ) or any(rule.get("whenUnsatisfiable") == "ScheduleAnyway" for rule in spec.topology_spread_constraints)
