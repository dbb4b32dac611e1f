"""The scheduling cycle over the ledger: hold at filter, check at bind.

Nothing here does I/O or reads a clock. Each method is one step under the lock, so that any order of
calls and watch events can be replayed in a test.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from extender.allocator import allocate, diagnosis, snapshots
from extender.cache import nominations
from extender.framework import pod_info, pod_requests
from extender.scheduler import unschedulable
from gpuslice.api import objects, reasons
from policies.api import policy_set

HOLD_SECONDS = 30.0
# Between filter and bind, kube-scheduler by default waits this long for volumes, and for ResourceClaims.
PRE_BIND_SECONDS = 600.0
# The API server gives up on a request after 60 s. Until then an unanswered Binding may still land.
DOUBT_SECONDS = 70.0
TOP_SCORE = 10
MOST_LEARNED = 20_000


class Refusal(Exception):
    """A bind that must not happen. The scheduler tries the pod again."""


class NotHeld(Refusal):
    """Filter has not passed the pod, or too long ago."""


class Verdict(NamedTuple):
    nodes: list[str]
    refused: dict[str, str]


@dataclasses.dataclass
class Attempt:
    """A pod between filter and the watch's word that it is bound."""

    pod: objects.Pod
    expires: float
    choice: allocate.Choice | None = None
    basis: tuple[object, ...] = ()  # what the choice rested on, apart from other pods' claims
    # Once a Binding was sent, the clock alone never frees the hold: the pod may be running.
    sent: bool = False
    unanswered: int = 0


class Scheduler:
    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self.lock = threading.RLock()
        self.planner = snapshots.Planner(policies)
        self.ledger = self.planner.ledger
        self.nominations = nominations.Nominations(self.ledger)
        self.attempts: dict[str, Attempt] = {}
        self.waiting = unschedulable.Room(self.planner, self.nominations, self.lock)
        self._policies = policies
        self._learned: dict[str, None] = {}  # the unbound pods that the forecast has counted, oldest first

    # What the watches report

    def put_pod(self, pod: objects.Pod) -> None:
        uid = pod.metadata.uid
        if not pod.spec.node_name and not pod.finished:
            with self.lock:
                self.nominations.observe(pod)
            return
        claim = pod_info.of_bound(pod)
        with self.lock:
            if claim and claim.cards and uid not in self.ledger.claims and uid not in self._learned:
                self.planner.learn(pod)  # which is how a restart learns the demand again
            self._forget(uid)
            if claim:
                self.ledger.book(uid, claim)
            else:
                self.ledger.release(uid)

    def remove_pod(self, pod: objects.Object) -> None:
        with self.lock:
            self._forget(pod.metadata.uid)
            self.ledger.release(pod.metadata.uid)

    def put_node(self, node: objects.Node) -> None:
        with self.lock:
            self.ledger.put_node(node)

    def remove_node(self, node: objects.Object) -> None:
        with self.lock:
            self.ledger.remove_node(node)

    # What the scheduler asks

    def filter(self, pod: objects.Pod, nodes: Sequence[str], now: float) -> Verdict:
        uid = pod.metadata.uid
        with self.lock:
            if settled := self._settled_node(uid):
                if settled in nodes:
                    return Verdict([settled], {})
                self.waiting.enter(pod, nodes, self._policies(), now)
                return Verdict([], dict.fromkeys(nodes, f"the pod is being bound to {settled}"))
            self._drop(uid)
            self.waiting.leave(uid)
            if uid not in self._learned:
                self._learned[uid] = None
                # No watch event ends a pod that was gone before its filter.
                if len(self._learned) > MOST_LEARNED:
                    del self._learned[next(iter(self._learned))]
                self.planner.learn(pod)
            policies = self._policies()
            try:
                with self.nominations.usable_by(uid):
                    verdict = self._filter(pod, self.planner.demand(pod), nodes, now)
                nearest = reasons.nearest(verdict.refused.values()) if verdict.refused else None
                code = nearest.code if nearest else "other"
            except pod_requests.Unplaceable as error:
                self._drop(uid)
                verdict, code = Verdict([], dict.fromkeys(nodes, str(error))), error.code
            if not verdict.nodes:
                self.waiting.enter(pod, nodes, policies, now, code)
            return verdict

    def prioritize(self, pod: objects.Pod, nodes: Sequence[str]) -> list[int]:
        """The best node alone scores: graded scores let weak stock scorers undo the packing."""
        with self.lock:
            rows = self.ledger.fleet().rows(nodes)
            try:
                with self.nominations.usable_by(pod.metadata.uid):
                    best = allocate.cheapest(self.planner.costs(self.planner.demand(pod), rows))
            except pod_requests.Unplaceable:
                best = None
            return [TOP_SCORE if index == best else 0 for index in range(len(nodes))]

    def begin_bind(self, uid: str, node: str, now: float) -> tuple[objects.Pod, allocate.Choice]:
        """Checks the placement once more and pins its hold. `end_bind` must follow."""
        with self.lock:
            attempt = self.attempts.get(uid)
            if attempt is None:
                raise NotHeld("the pod is already bound or gone, or its hold has expired")
            if not attempt.sent:
                attempt.choice = self._recheck(attempt, node)
            if attempt.choice is None or attempt.choice.node != node:
                raise Refusal(f"an earlier Binding to another node than {node} may still land")
            attempt.sent = True
            attempt.unanswered += 1
            attempt.expires = now + DOUBT_SECONDS
            return attempt.pod, attempt.choice

    def end_bind(self, uid: str, *, rejected: bool) -> None:
        """`rejected` means that this Binding certainly changed nothing."""
        with self.lock:
            if rejected and (attempt := self.attempts.get(uid)):
                attempt.unanswered -= 1
                if not attempt.unanswered:
                    self._drop(uid)

    # Housekeeping

    def expire(self, now: float) -> list[objects.Pod]:
        """Frees overdue holds. Returns the pods whose hold only `settle` may free."""
        with self.lock:
            overdue = [attempt for attempt in self.attempts.values() if attempt.expires <= now]
            for attempt in overdue:
                if not attempt.sent:
                    self._drop(attempt.pod.metadata.uid)
            return [attempt.pod for attempt in overdue if attempt.sent]

    def settle(self, uid: str, live: objects.Pod | None, asked_at: float) -> None:
        """Ends the doubt about a Binding, given the pod of that name as the API server had it."""
        with self.lock:
            attempt = self.attempts.get(uid)
            if attempt is None or attempt.expires > asked_at:
                return
            if live and live.metadata.uid == uid and pod_info.of_bound(live):
                attempt.expires = asked_at + HOLD_SECONDS  # the watch is behind, and will bring it
            else:
                self._drop(uid)

    def _filter(
        self, pod: objects.Pod, demand: pod_requests.Demand, nodes: Sequence[str], now: float
    ) -> Verdict:
        discouraged = self.ledger.discouraged
        has_say = _has_preferences(pod) or bool(discouraged and not discouraged.isdisjoint(nodes))
        node = None if has_say else self.planner.best_if_offered(demand, nodes)
        if node is None:
            fleet = self.ledger.fleet()
            rows = fleet.rows(nodes)
            cost = self.planner.costs(demand, rows)
            if (best := allocate.cheapest(cost)) is None:
                why = diagnosis.explain(fleet, demand, rows, cost)
                return Verdict([], {name: reason.value for name, reason in zip(nodes, why, strict=True)})
            node = nodes[best]
            if has_say or not (demand.parts or fleet.has_cards(rows).all()):
                fitting = [nodes[index] for index in np.flatnonzero(np.isfinite(cost)).tolist()]
                if len(fitting) > 1:
                    self.attempts[pod.metadata.uid] = Attempt(pod, now + _hold_seconds(pod))
                    return Verdict(fitting, {})
        choice = self.planner.hold(pod, demand, node)
        self.attempts[pod.metadata.uid] = Attempt(pod, now + _hold_seconds(pod), choice, self._basis(node))
        return Verdict([node], {})

    def _recheck(self, attempt: Attempt, node: str) -> allocate.Choice:
        """Keeps the held cards if nothing has changed under them, and otherwise places the pod anew."""
        pod = attempt.pod
        if attempt.choice and attempt.basis == self._basis(node) and self.ledger.is_sound(pod.metadata.uid):
            return attempt.choice
        self.ledger.release(pod.metadata.uid)
        try:
            with self.nominations.usable_by(pod.metadata.uid):
                choice = self.planner.hold(pod, self.planner.demand(pod), node)
        except pod_requests.Unplaceable as error:
            self._drop(pod.metadata.uid)
            raise Refusal(str(error)) from error
        if choice is None:
            self._drop(pod.metadata.uid)
            raise Refusal(f"node {node} no longer has room for the pod")
        return choice

    def _basis(self, node: str) -> tuple[object, ...]:
        return node, self.ledger.nodes.get(node), self._policies()

    def _settled_node(self, uid: str) -> str | None:
        """Where the pod is or may already be bound. Placing it anew would free room that is in use."""
        attempt, claim = self.attempts.get(uid), self.ledger.claims.get(uid)
        return claim.node if claim and (attempt is None or attempt.sent) else None

    def _drop(self, uid: str) -> None:
        self.attempts.pop(uid, None)
        self.ledger.release(uid)
        self.nominations.sync(uid)

    def _forget(self, uid: str) -> None:
        """The pod is bound or gone."""
        self.attempts.pop(uid, None)
        self.waiting.leave(uid)
        self.nominations.forget(uid)
        self._learned.pop(uid, None)


def _hold_seconds(pod: objects.Pod) -> float:
    """Long enough for kube-scheduler to get from filter to bind."""
    has_volumes = any(volume.persistent_volume_claim or volume.ephemeral for volume in pod.spec.volumes)
    return HOLD_SECONDS + PRE_BIND_SECONDS * (has_volumes + bool(pod.spec.resource_claims))


def _has_preferences(pod: objects.Pod) -> bool:
    """Whether the stock scorers should have a say in the choice of node."""
    spec = pod.spec
    return any(
        affinity.get("preferredDuringSchedulingIgnoredDuringExecution") for affinity in spec.affinity.values()
    ) or any(each.get("whenUnsatisfiable") == "ScheduleAnyway" for each in spec.topology_spread_constraints)
