"""The scheduling cycle: filter reserves cards for a pod, and bind checks them once more.

`Scheduler` owns all of the extender's state. Each public method is one step under its lock, and none does
I/O or reads a clock, so any order of calls and watch events can be replayed in a test.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import cachetools
import msgspec
import numpy as np

from extender.allocator import kept_room, messages, snapshots
from extender.cache import reservations
from extender.framework import node_info, pod_info, pod_requests
from extender.preemption import defragmenting, disruption_budgets, eligibility, planning, victims
from extender.scheduler import (
    assumed,
    coscheduling,
    long_searches,
    node_choice,
    pod_groups,
    post_filter,
    replacements,
    resizes,
    scheduling_queue,
    standings,
    unschedulable,
)
from gpuslice.api import names, node_selection, objects, reasons, records
from policies.api import policy_set

Kind = reservations.Kind
Refusal = assumed.Refusal
NotReserved = assumed.NotReserved
Verdict = node_choice.Verdict

HOLD_SECONDS, PRE_BIND_SECONDS = assumed.HOLD_SECONDS, assumed.PRE_BIND_SECONDS
TURN_SECONDS = scheduling_queue.TURN_SECONDS
# The API server gives up on a request after 60 s. Until then an unanswered Binding may still take effect.
DOUBT_SECONDS = 70.0
SEARCH_PAUSE_SECONDS = long_searches.PAUSE_SECONDS
TOP_SCORE = 10
MOST_LEARNED = scheduling_queue.MOST_REMEMBERED
KUBE_SCHEDULER = "kube_scheduler"  # the code of a pod that it refuses before filter is asked


class Scheduler:
    """Methods that take a `request` use it in place of resolving the pod's policy again.

    `epoch` is the time, in seconds since 1970, at which `now` was 0. With `defer_searches`, some thread
    must keep calling `search`.
    """

    def __init__(
        self, policies: Callable[[], policy_set.PolicySet], epoch: float = 0, *, defer_searches: bool = False
    ) -> None:
        self._lock, self._epoch = threading.RLock(), epoch
        self._cache = cache = assumed.Cache(policies)
        self._live, self._ledger, self._reservations = cache.live, cache.ledger, cache.reservations
        self._queue = queue = scheduling_queue.SchedulingQueue(cache, epoch)
        self._groups, self._coscheduler = queue.groups, queue.coscheduler
        self._post_filter = post_filter.PostFilter(cache, queue, epoch)
        self._held, self._resizes = replacements.Held(cache), resizes.Resizes(cache)
        # Unbound pods that the forecast has counted. No watch event ends one that was gone before its filter.
        self._learned = cachetools.FIFOCache[str, bool](MOST_LEARNED)
        self._searches = long_searches.LongSearches(cache.live, deferred=defer_searches)
        # The first release's names for these. gpuslice's own code uses the methods below.
        self.lock, self.planner, self.ledger = self._lock, self._live, self._ledger

    # What the watches report

    def put_pod(self, pod: objects.Pod) -> None:
        uid = pod.metadata.uid
        if not pod.spec.node_name and not pod.finished:
            with self._lock:
                self._queue.rank(pod)
                self._put_member(pod)
                if pod.metadata.deletion_timestamp:
                    self._queue.take(uid)
                elif nomination := pod.record(records.Nomination):
                    self._reservations.nominate(pod, nomination)
            return
        claim = pod_info.of_bound(pod)
        with self._lock:
            if not self._resizes.is_news(pod):
                return
            self._put_member(pod)
            if claim and claim.cards and uid not in self._learned and not self._cache.has_place(uid):
                self._live.learn(pod)  # which is how a restart learns the demand again
            self._forget(uid)
            if claim:
                self._ledger.book(uid, claim)
            else:
                self._release(uid)

    def remove_pod(self, pod: objects.Object) -> None:
        with self._lock:
            if not self._reservations.get(pod.metadata.uid, Kind.ATTACHED):
                self._coscheduler.lose(pod.metadata.uid)
                self._resizes.forget(pod.metadata.uid)
                self._groups.remove(pod.metadata.uid)
                self._forget(pod.metadata.uid)
                self._release(pod.metadata.uid)

    def put_unschedulable(self, pod: objects.Pod, now: float, *, by_filter: bool) -> None:
        """For a pod that kube-scheduler has marked so. It asks no extender if it refuses every node."""
        uid = pod.metadata.uid
        with self._lock:
            waiting = self._queue.find(uid)
            if not pod.gpu_containers or (not waiting and self._cache.has_place(uid)):
                return
            if not by_filter:
                waiting = waiting or self._queue.add(pod, KUBE_SCHEDULER, (), now, None)
                short = unschedulable.short_rows(self._ledger.fleet(), pod)
                waiting.refused_at, waiting.short = math.inf, np.union1d(waiting.short, short)
                waiting.tried_under = None
            elif not (waiting or self._queue.is_plain or uid in self._learned):  # an earlier run refused it
                self._learn_once(pod)
                self._queue.to_wake[uid] = pod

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
            self._searches.forget_node(node.metadata.name)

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
            # 1. A pod that may already be bound stays where it is: placing it again would free room in use.
            if node := self._cache.possibly_bound_to(uid):
                verdict = node_choice.only(node, nodes)
                if not verdict.nodes:
                    self._queue.add(pod, "other", nodes, now, self._queue.find(uid))
                return verdict
            self._groups.put(pod, watched=False)
            self._queue.add_part_bound(now)
            if group := self._groups.together(uid):
                return self._filter_member(pod, group, nodes, now)
            # 2. Undo the pod's last cycle.
            earlier = self._reservations.get(uid, Kind.ASSUMED)
            self._reservations.end(uid, Kind.ASSUMED)
            waited = self._queue.take(uid)
            self._held.hand_over(pod)
            # 3. Room that has come free goes first to the waiting pods that are ahead of this one.
            self._queue.serve(now, pod, waited)
            try:
                # 4. Choose the node, and reserve cards there until bind.
                request = self._live.resolve(pod, request)
                verdict, code = self._assume_best(request, nodes, now, waited, earlier)
            except pod_requests.Unplaceable as error:
                verdict, code = Verdict([], dict.fromkeys(nodes, str(error))), error.code
            # 5. A pod that was refused waits until there is room.
            if not verdict.nodes:
                history = self._queue.add(pod, code, nodes, now, waited).history
                if self._searches.awaits_first(uid):  # it may fit as things are, so nobody is evicted yet
                    history.plan_after = now + TURN_SECONDS
            return verdict

    def explain(
        self, pod: objects.Pod, refused: Mapping[str, str], request: pod_requests.Request | None = None
    ) -> dict[str, str]:
        """Of the nodes that filter refused, the nearest one, with figures and names added to its reason."""
        with self._lock:
            return messages.short_form(self._cache.snapshot_for(pod.metadata.uid), pod, refused, request)

    def prioritize(
        self, pod: objects.Pod, nodes: Sequence[str], request: pod_requests.Request | None = None
    ) -> list[int]:
        """Only the best node scores: with graded scores, kube-scheduler's own would undo the packing."""
        with self._lock:
            snapshot = self._cache.snapshot_for(pod.metadata.uid)
            try:
                best = snapshot.evaluate(snapshot.demand(pod, request), nodes).best()
            except pod_requests.Unplaceable:
                best = None
        return [TOP_SCORE if node == best else 0 for node in nodes]

    def begin_bind(self, uid: str, node: str, now: float) -> tuple[objects.Pod, pod_info.Choice]:
        """Checks the placement once more, and keeps it until the outcome is known. `end_bind` must follow.

        For a gang's member it raises `coscheduling.Waits` until the others have come this far.
        """
        with self._lock:
            if not self._reservations.get(uid, Kind.ASSUMED):
                raise NotReserved("the pod is already bound or gone, or its reservation has expired")
            next_member = self._coscheduler.permit(uid, node, now)
            reservation = self._reservations.get(uid, Kind.ASSUMED)
            assert reservation
            reservation = self._cache.checked(reservation, node, now)
            if reservation.choice is None or reservation.choice.node != node:
                raise Refusal(f"an earlier Binding to another node than {node} may still take effect")
            reservation.sent = True
            reservation.unanswered += 1
            reservation.expires = now + DOUBT_SECONDS
            return reservation.pod, self._stamped(reservation.pod, reservation.choice, next_member, now)

    def bound_together(self, uid: str) -> set[str]:
        """The UIDs of the other members whose Bindings are sent with this pod's."""
        with self._lock:
            group = self._groups.of(uid)
            return set(group.last_sent) - {uid} if group and uid in group.last_sent else set()

    def end_bind(self, uid: str, *, rejected: bool) -> None:
        """`rejected` means that this Binding certainly changed nothing."""
        with self._lock:
            if rejected and (reservation := self._reservations.get(uid, Kind.ASSUMED)):
                reservation.unanswered -= 1
                if not reservation.unanswered:
                    self._reservations.end(uid, Kind.ASSUMED)

    # Preemption

    def may_preempt(self, pod: objects.Pod) -> bool:
        """By priority, on one node. Not while the victims of its last preemption are still ending."""
        uid = pod.metadata.uid
        with self._lock:
            return (
                min(self._ledger.priorities, default=pod.spec.priority) < pod.spec.priority
                and pod.spec.preemption_policy != "Never"
                and uid in self._queue.waiting
                and not self._searches.awaits_first(uid)
                and not (self._live.policies().queues or self._groups.together(uid))  # see `make_room`
                and (not self._cache.counts_as_nominated(uid) or self._ledger.is_sound(uid))
            )

    def may_evict(self, pod: objects.Pod, now: float) -> Callable[[Iterable[str]], bool]:
        """Whether kube-scheduler, which knows no gangs or queues, may evict some pods for this one."""
        with self._lock:
            if self._groups.together(pod.metadata.uid):
                return lambda _: False
            if not (self._groups or self._live.policies().queues):
                return lambda _: True
            rules = eligibility.Rules(self._live.fork(), pod, self._reservations.kinds(), now + self._epoch)
        return rules.may_go_alone

    def preemption_candidates(
        self, pod: objects.Pod, victims_by_node: Mapping[str, Sequence[str]], now: float = math.inf
    ) -> tuple[pod_requests.Demand, list[victims.Candidate]]:
        """Copies of these nodes, with kube-scheduler's own victims. Raises `Unplaceable`."""
        with self._lock:
            demand, reserved = self._live.demand(pod), self._reservations.kinds()
            spanning = self._groups or self._live.policies().queues
            fork = self._live.fork(None if spanning else victims_by_node).remove(pod.metadata.uid)
        rules = eligibility.Rules(fork, pod, reserved, now + self._epoch)
        return demand, list(victims.candidates(fork, pod, victims_by_node, reserved, rules))

    def plan_preemption(
        self,
        pod: objects.Pod,
        victims_by_node: Mapping[str, Sequence[str]],
        budgets: Sequence[disruption_budgets.Budget],
        now: float = math.inf,
    ) -> victims.Plan | None:
        """The best plan on these nodes. The search is slow, so it runs without the lock."""
        try:
            demand, candidates = self.preemption_candidates(pod, victims_by_node, now)
        except pod_requests.Unplaceable:
            return None
        return victims.choose(demand, candidates, self._live.policies(), budgets)

    def make_room(self, now: float, budgets: Callable[[], planning.Budgets]) -> planning.Preemption | None:
        """Keeps room for the first pod or gang that has waited long, and plans for the first that may evict.

        The search runs without the lock, and so does `budgets`. Each of the plans needs `nominate`.
        """
        with self._lock:
            if not (begun := self._post_filter.begin(now)):
                return None
        kept, preemption = begun.run(budgets)
        with self._lock:
            self._post_filter.keep(kept, now)
            return preemption if preemption and self._post_filter.accept(preemption, now) else None

    def nominate(self, pod: objects.Pod, nomination: records.Nomination, plan: victims.Plan) -> bool:
        """Reserves the plan's cards. False if the pod has a place by now, or the plan no longer works."""
        uid, going = pod.metadata.uid, plan.victims | plan.leaving
        with self._lock:
            if self._cache.has_place(uid):
                return False
            self._reservations.end(uid, Kind.NOMINATED)
            trial = self._live.fork({nomination.node, *(claim.node for claim in going.values())}).remove(
                *going
            )
            claim = pod_info.of_placed(pod, *plan.choice)
            try:
                trial.check_quota(claim, trial.resolve(pod))
            except pod_requests.Unplaceable:
                return False
            trial.ledger.book(uid, claim)
            if not trial.ledger.is_sound(uid) or not self._reservations.nominate(pod, nomination):
                return False
            for displaced in plan.leaving:
                self._reservations.end(displaced, Kind.NOMINATED)
            return True

    def note_evicted(self, uids: Iterable[str], now: float) -> None:
        """Call it first, as a gang's new members may come before the watch reports the end of the old."""
        with self._lock:
            self._cache.evicted |= dict.fromkeys(uids, now)
            self._post_filter.note_evicted(now)

    def note_spared(self, uids: Iterable[str]) -> None:
        """Their eviction has failed after all."""
        with self._lock:
            for uid in uids:
                self._cache.evicted.pop(uid, None)

    def gang_members_to_undo(self, now: float) -> list[objects.Pod]:
        with self._lock:
            return self._coscheduler.to_undo(now)

    def is_nominated(self, uid: str) -> bool:
        with self._lock:
            return self._reservations.get(uid, Kind.NOMINATED) is not None

    def end_nomination(self, uid: str) -> None:
        with self._lock:
            self._reservations.end(uid, Kind.NOMINATED)

    # Defragmenting and resizing

    def to_defragment(
        self, now: float, *, unasked: bool
    ) -> tuple[planning.Cluster, list[planning.Job]] | None:
        """Copies, so that the search needs no lock. None if no pod waits for room."""
        with self._lock:
            self._queue.serve(now)
            if not (jobs := self._post_filter.jobs(now, unasked=unasked)):
                return None
            cluster = self._post_filter.cluster(now)
        return cluster(), jobs

    def hold_replacements(
        self, plan: defragmenting.Plan, expires: float, now: float, *, unasked: bool
    ) -> bool:
        """False if the plan no longer works. `expires` is in seconds since 1970, as for a nomination."""
        with self._lock:
            if unasked and not self._post_filter.accept(plan.preemption, now):
                return False
            ending = [
                uid for uid, claim in self._ledger.claims.items() if claim.ending and not claim.lingering
            ]
            return self._held.add(
                plan.moves, [*plan.preemption.victims, *ending, *self._cache.evicted], expires
            )

    def pods_to_resize(self) -> list[objects.Pod]:
        with self._lock:
            return list(self._resizes.asked.values())

    def begin_resize(self, pod: objects.Pod, request: records.Resize, now: float) -> records.Placement | None:
        """None if the pod has changed since `pods_to_resize`. Raises `Refusal`."""
        with self._lock:
            self._queue.serve(now)  # freed room goes first to those that wait
            return self._resizes.decide(pod, request) if self._resizes.is_current(pod) else None

    def cancel_resize(self, pod: objects.Pod) -> None:
        """No write of its new placement can have taken effect."""
        with self._lock:
            if self._resizes.is_current(pod):
                self._resizes.forget(pod.metadata.uid)
                self.put_pod(pod)

    # Housekeeping

    def expire(self, now: float, kind: Kind = Kind.ASSUMED) -> list[objects.Pod]:
        """Ends overdue reservations, but returns the pods whose Binding was sent: those need `settle`."""
        with self._lock:
            if kind is Kind.ASSUMED:
                self._coscheduler.expire(now)
            overdue = [found for found in self._reservations.of_kind(kind) if found.expires <= now]
            for reservation in overdue:
                if not reservation.sent:
                    self._reservations.end(reservation.pod.metadata.uid, kind)
            return [reservation.pod for reservation in overdue if reservation.sent]

    def settle(self, uid: str, live: objects.Pod | None, asked_at: float) -> None:
        """Finds out whether a Binding took effect, from the pod of that name as the API server had it."""
        with self._lock:
            reservation = self._reservations.get(uid, Kind.ASSUMED)
            if reservation is None or reservation.expires > asked_at:
                return
            if live and live.metadata.uid == uid and pod_info.of_bound(live):
                reservation.expires = asked_at + HOLD_SECONDS  # the watch is behind, and will bring it
            else:
                self._reservations.end(uid, Kind.ASSUMED)

    def search(self, now: float) -> bool:
        """Runs one deferred search, without the lock. False if there was none."""
        with self._lock:
            if not (uid := next(iter(self._searches.due), "")):
                return False
            run, decided = self._searches.begin(uid, self._cache.snapshot_for(uid)), False
        try:
            decided = run()
        finally:
            with self._lock:
                is_first = self._searches.awaits_first(uid)
                self._searches.end(uid, now, decided=decided)
                if waiting := self._queue.waiting.get(uid):
                    waiting.tried_under = None
                    if is_first:  # even if it does not fit, since it may now preempt, or be told the reason
                        waiting.history.plan_after, self._queue.to_wake[uid] = now, waiting.pod
                    self._queue.serve(now)
        return True

    def recount(self) -> None:
        """Counts the nodes that have changed, so that the next filter need not."""
        with self._lock:
            self._ledger.fleet()

    def pods_to_wake(self, now: float) -> Iterator[objects.Pod]:
        """Each waiting pod for which room is now reserved."""
        with self._lock:
            self._queue.forget_old(now)
            self._queue.serve(now)
            served = list(self._queue.to_wake.items())
        for uid, pod in served:
            yield pod  # a caller that stops here is given the pod again next time
            with self._lock:
                if self._queue.to_wake.get(uid) is pod:
                    del self._queue.to_wake[uid]

    def stop_waiting(self, uid: str) -> None:
        """Room would not help the pod now, so none is made for it."""
        with self._lock:
            self._queue.take(uid)

    def has_waiting_pods(self) -> bool:
        return bool(self._queue.waiting or self._live.kept or self._cache.evicted)

    def unread(self) -> tuple[list[tuple[objects.Pod, pod_groups.Details | None]], list[objects.Pod]]:
        """A member of each gang that waits for members or for its details; and pods whose volumes matter."""
        with self._lock:
            if self._queue.is_plain:
                return [], []
            members = [
                (next(iter(group.members.values())).pod, group.details)
                for group in self._groups.waiting()
                if group.gang.source or group.code in ("", coscheduling.INCOMPLETE)
            ]
            waiting = self._queue.waiting.values()
            return members, [one.pod for one in waiting if one.short.size and one.has_unread_volumes]

    def put_gang_details(self, member: objects.Pod, details: pod_groups.Details) -> None:
        with self._lock:
            self._groups.describe(member.metadata.uid, details)

    def put_volumes(self, uid: str, affinities: Sequence[node_selection.Selector]) -> None:
        with self._lock:
            if waiting := self._queue.find(uid):
                waiting.history.volumes, waiting.tried_under = tuple(affinities), None

    def stand_by(self) -> None:
        """Another replica leads now, so no pod waits on this one."""
        with self._lock:
            for uid in [*self._queue.waiting, *self._queue.turns]:
                self._queue.take(uid)
                self._learned.pop(uid, None)
            self._live.kept = None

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

    def nodes(self) -> dict[str, node_info.Node]:
        with self._lock:
            return self._ledger.nodes.copy()

    def allocations(self) -> list[tuple[str, pod_info.Claim, Kind | None]]:
        """Each pod that has cards: its UID, what it holds and, if that is only reserved, why."""
        with self._lock:
            claims, reserved = self._ledger.claims.copy(), self._reservations.kinds()
        return [(uid, claim, reserved.get(uid)) for uid, claim in claims.items() if claim.cards != {}]

    def queue_statuses(self) -> list[standings.QueueStatus]:
        with self._lock:
            if not self._live.policies().queues:
                return []
            snapshot, waiting = self._live.fork(), [waiting.pod for waiting in self._queue.waiting.values()]
        return standings.of_queues(snapshot, waiting)

    def standing(
        self,
        uid: str,
        waiting: Iterable[objects.Pod],
        budgets: planning.Budgets,
        now: float,
        read: replacements.ReadPod = lambda *_: None,
    ) -> standings.Standing:
        """Only for an offline scheduler, which is of no use afterwards."""
        with self._lock:
            nodes = list(self._ledger.nodes)
            for pod in waiting:
                self._queue.add(pod, "", nodes, now, None)
            return standings.of_pod(self._cache, self._queue, self._post_filter, uid, budgets, now, read)

    def waiting_reasons(self) -> dict[str, str]:
        """By UID, the code of what stops each waiting pod."""
        with self._lock:
            together = {
                uid: group.code
                for group in self._groups.waiting()
                for uid in self._groups.count(group).together
            }
            return {uid: together.get(uid) or waiting.reason for uid, waiting in self._queue.waiting.items()}

    # The rest is called with the lock held

    def _assume_best(
        self,
        request: pod_requests.Request,
        nodes: Sequence[str],
        now: float,
        waited: unschedulable.WaitingPod | None,
        earlier: reservations.Reservation | None,
    ) -> tuple[Verdict, str]:
        """A refusal comes with its code. Raises `Unplaceable`."""
        uid, queue = request.pod.metadata.uid, self._queue
        self._learn_once(request.pod, request)
        snapshot = self._cache.snapshot_for(uid)
        request = snapshot.within_quota(request)
        promised = (
            set() if queue.is_plain or not request.demand.parts else self._lacking_host(snapshot, request)
        )
        open_nodes = [node for node in nodes if node not in promised] if promised else nodes
        quick = self._searches.only_short(uid, now)
        # Nothing is reserved while kube-scheduler picks among nodes, which could cost the turn.
        pick = bool(waited and (queue.waiting or queue.turns))
        verdict, code = node_choice.choose(snapshot, request, open_nodes, quick=quick, pick=pick)
        if not verdict.nodes and queue.take_back_turns(request, nodes, now, waited):
            snapshot, promised = (
                self._cache.snapshot_for(uid),
                promised & self._lacking_host(snapshot, request),
            )
            open_nodes = [node for node in nodes if node not in promised]
            verdict, code = node_choice.choose(snapshot, request, open_nodes, quick=quick, pick=True)
        if code == reasons.Reason.TOO_COMPLEX.code:
            if earlier and (node := self._cache.assume_again(snapshot, request, earlier, open_nodes, now)):
                return Verdict([node], {}), ""
            self._searches.note_undecided(request, open_nodes, now)
        if verdict.nodes:
            self._cache.assume(snapshot, request, verdict.nodes, now)
        elif kept := promised.intersection(nodes):
            verdict.refused.update(dict.fromkeys(kept, reasons.Reason.KEPT.value))
            code = reasons.Reason.KEPT.code
        return verdict, code

    def _lacking_host(self, snapshot: snapshots.Snapshot, request: pod_requests.Request) -> set[str]:
        """kube-scheduler does not know of the CPU and memory that pods with reserved room will need."""
        nominated = (
            reservation.pod.metadata.uid for reservation in self._reservations.of_kind(Kind.NOMINATED)
        )
        claims, fleet = self._ledger.claims, snapshot.ledger.fleet()
        nodes = {
            claims[uid].node
            for uid in (*nominated, *self._coscheduler.held, *self._queue.turns)
            if uid in claims
        }
        return {node for node in nodes if any(map(int.__lt__, fleet.node(node).host, request.demand.host))}

    def _filter_member(
        self, pod: objects.Pod, group: pod_groups.Group, nodes: Sequence[str], now: float
    ) -> Verdict:
        uid, queue = pod.metadata.uid, self._queue
        self._learn_once(pod)
        if not (group.attempt and uid in group.attempt.members):
            self._reservations.end(uid, Kind.ASSUMED)
            earlier = queue.take(uid)
            waiting = queue.add(pod, coscheduling.NO_ROOM, nodes, now, earlier)
            # kube-scheduler tries every member again whenever a pod ends, and one trial serves them all.
            same = (
                earlier
                and np.array_equal(earlier.rows, waiting.rows)
                and group.releases == self._ledger.releases
            )
            waiting.tried_under = earlier.tried_under if earlier and same else None
            queue.add_alike(waiting, group, now)
            queue.serve(now, pod, waiting)
        queue.to_wake.pop(uid, None)
        if node := self._coscheduler.confirm(group, pod, nodes, now):
            return Verdict([node], {})
        return Verdict([], dict.fromkeys(nodes, group.text))

    def _stamped(
        self, pod: objects.Pod, choice: pod_info.Choice, next_member: str, now: float
    ) -> pod_info.Choice:
        """With what a later run must know to evict the pod rightly."""
        live, kept = self._live, self._live.kept
        by_kueue = names.KUEUE_ADMITTED in pod.metadata.labels
        if not (next_member or kept or by_kueue or live.policies().queues):
            return choice
        cards = self._ledger.claims[pod.metadata.uid].cards or {}
        on_kept = bool(
            kept
            and pod.metadata.uid not in kept.members
            and not cards.keys().isdisjoint(kept.cards.get(choice.node, ()))
        )
        if on_kept:
            self._post_filter.note_loan(pod.metadata.uid)
        lent = on_kept and kept_room.is_safe_to_evict(pod) and not next_member
        bound_at = math.ceil(now + self._epoch) if live.policies().queues or lent else 0
        placement = msgspec.structs.replace(
            choice.placement, bound_at=bound_at, next_member=next_member, lent=lent, by_kueue=by_kueue
        )
        return choice._replace(placement=placement)

    def _put_member(self, pod: objects.Pod) -> None:
        uid = pod.metadata.uid
        before = self._groups.of(uid)
        self._groups.put(pod, watched=True)
        if before and (before is not self._groups.of(uid) or pod.spec.node_name):
            self._coscheduler.lose(uid)

    def _learn_once(self, pod: objects.Pod, request: pod_requests.Request | None = None) -> None:
        if pod.metadata.uid not in self._learned:
            self._learned[pod.metadata.uid] = True
            if request:
                self._live.forecast.observe(request.demand)
            else:
                self._live.learn(pod)

    def _release(self, uid: str) -> None:
        self._post_filter.note_end(uid)
        self._ledger.release(uid)

    def _forget(self, uid: str) -> None:
        """The pod is bound or gone."""
        self._reservations.forget(uid)
        self._queue.forget(uid)
        self._learned.pop(uid, None)
        self._searches.forget(uid)
