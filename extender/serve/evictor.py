"""Preemption. kube-scheduler finds no victims on a node that only an extender refused."""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Mapping, MutableMapping, Sequence

import cachetools

from extender.framework import pod_info
from extender.preemption import disruption_budgets, planning, victims
from extender.scheduler import cycle
from extender.serve import related_objects
from gpuslice.api import names, objects, records
from gpuslice.k8s import evictions, kube
from gpuslice.server import loops

log = logging.getLogger(__name__)

SPARE_SECONDS = 60  # a nomination lasts this much longer than its victims may take to end
_PROPOSAL_SECONDS = 10.0
_MOST_PROPOSALS = 10_000
_RETRY_SECONDS, _RETRIED_FOR_SECONDS = 5.0, 600.0
_Evictions = MutableMapping[str, evictions.Eviction]
_Proposals = MutableMapping[str, dict[str, victims.Plan]]


class Preemptor:
    def __init__(
        self,
        api: kube.Client,
        scheduler: cycle.Scheduler,
        source: str,
        evictor: evictions.Evictor | None = None,
    ) -> None:
        self._api = api
        self._scheduler = scheduler
        self._evictor = evictor or evictions.Evictor(api, source)
        self._queue: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._refused: dict[str, tuple[objects.Pod, Sequence[str]]] = {}
        # By UID: plans given to kube-scheduler, which picks one and evicts by itself.
        self._proposals: _Proposals = cachetools.TTLCache(_MOST_PROPOSALS, _PROPOSAL_SECONDS)
        self._rest_of_gangs: _Evictions = cachetools.TTLCache(_MOST_PROPOSALS, _RETRIED_FOR_SECONDS)
        self._retry_at = 0.0
        self._lock = threading.Lock()  # of the proposals, so that a pod never gets both one and our own plan

    def start(self, stopped: threading.Event | None = None) -> None:
        loops.Loop("preemption", self._take_next, stopped or threading.Event(), every=0).start()

    def consider(self, pod: objects.Pod, nodes: Sequence[str]) -> None:
        """For a pod that filter refused. Planning takes too long to keep the scheduler waiting."""
        if self._scheduler.may_preempt(pod):
            self._refused[pod.metadata.uid] = (pod, nodes)
            self._queue.put(pod.metadata.uid)

    def amend(self, pod: objects.Pod, proposed: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Adds to the scheduler's victims on each node those that the cards need, or leaves the node out."""
        uid = pod.metadata.uid
        if names.PLACEHOLDER in pod.metadata.labels and not pod.gpu_containers:
            return {}
        now = time.monotonic()
        may_evict = self._scheduler.may_evict(pod, now)
        proposed = {node: uids for node, uids in proposed.items() if may_evict(uids)}
        if not pod.gpu_containers:
            return {node: list(uids) for node, uids in proposed.items()}
        budgets = self._budgets()
        found = {
            node: self._scheduler.plan_preemption(pod, {node: uids}, budgets, now)
            for node, uids in proposed.items()
        }
        plans = {
            node: plan for node, plan in found.items() if plan and may_evict([*proposed[node], *plan.victims])
        }
        with self._lock:
            if self._scheduler.is_nominated(uid):
                return {}
            if plans:
                self._proposals[uid] = plans
        return {node: [*proposed[node], *plan.victims] for node, plan in plans.items()}

    def notice(self, pod: objects.Pod) -> None:
        """Keeps the room once the scheduler has picked one of the proposals."""
        if pod.status.nominated_node_name and not pod.spec.node_name and self._picked(pod):
            self._refused[pod.metadata.uid] = (pod, [pod.status.nominated_node_name])
            self._queue.put(pod.metadata.uid)

    def step(self, uid: str) -> None:
        """Acts on one pod that `consider` or `notice` has queued."""
        if uid not in self._refused:
            return
        pod, nodes = self._refused.pop(uid)
        if picked := self._picked(pod):
            self._nominate(pod, picked)
        elif self._scheduler.may_preempt(pod):
            plan = self._scheduler.plan_preemption(pod, dict.fromkeys(nodes, ()), self._budgets())
            if plan and self._nominate(pod, plan, unless_proposed=True):
                message = f"preempted by {pod.key}, of higher priority, for a card on {plan.choice.node}"
                self._evict(plan.victims, "Preempted", dict.fromkeys(plan.victims, message))

    def make_room(self) -> bool:
        """For guarantees, gangs and pods that have waited long. It says whether there was anything to do."""
        self._evict_rest_of_gangs()
        for pod in self._scheduler.gang_members_to_undo(time.monotonic()):
            self._undo(pod)
        if not (found := self._scheduler.make_room(time.monotonic(), functools.cache(self._budgets))):
            return False
        messages = {
            uid: f"preempted by {found.job.name}, {found.reasons[uid]}, for a card on {claim.node}"
            for uid, claim in found.victims.items()
        }
        return self.carry_out(found, "Preempted", messages)

    def carry_out(self, found: planning.Preemption, reason: str, messages: Mapping[str, str]) -> bool:
        """Reserves the room, and evicts. False if the plan no longer works. Raises `ApiError`."""
        try:
            if not all(self._nominate(pod, plan, unless_proposed=True) for pod, plan in found.plans):
                self._end_nominations(found)
                return False
            self._evict(found.victims, reason, messages)
        except kube.ApiError:
            self._end_nominations(found)
            raise
        return True

    def _end_nominations(self, preemption: planning.Preemption) -> None:
        for pod, _ in preemption.plans:
            self._scheduler.end_nomination(pod.metadata.uid)

    def _undo(self, pod: objects.Pod) -> None:
        self._scheduler.note_evicted([pod.metadata.uid], time.monotonic())
        message = "evicted, as its gang was bound only in part and the other members have found no room"
        with kube.ignoring(evictions.BY_BUDGET):
            self._evictor.evict(evictions.Eviction(pod.metadata, "PartialGang", message))

    def _take_next(self) -> None:
        with contextlib.suppress(queue.Empty):
            uid = self._queue.get(timeout=1)
            try:
                self.step(uid)
            except kube.ApiError as error:
                log.warning("preemption is given up for now: %s", error, extra={"uid": uid})
                self._scheduler.end_nomination(uid)

    def _picked(self, pod: objects.Pod) -> victims.Plan | None:
        with self._lock:
            return self._proposals.get(pod.metadata.uid, {}).get(pod.status.nominated_node_name)

    def _budgets(self) -> list[disruption_budgets.Budget]:
        return related_objects.budgets(self._api)

    def _nominate(self, pod: objects.Pod, plan: victims.Plan, *, unless_proposed: bool = False) -> bool:
        grace = max((claim.grace_seconds for claim in (plan.victims | plan.leaving).values()), default=0)
        nomination = records.Nomination(*plan.choice, expires=time.time() + grace + SPARE_SECONDS)
        with self._lock:
            if unless_proposed and pod.metadata.uid in self._proposals:
                return False
            if not self._scheduler.nominate(pod, nomination, plan):
                return False
        annotations = {names.NOMINATION: records.encode(nomination)}
        self._api.annotate(kube.pod_path(pod.metadata), annotations, uid=pod.metadata.uid)
        return True

    def _evict(self, going: Mapping[str, pod_info.Claim], reason: str, messages: Mapping[str, str]) -> None:
        targets = [
            evictions.Eviction(objects.Metadata(claim.name, claim.namespace, uid), reason, messages[uid])
            for uid, claim in going.items()
        ]
        self._evictor.check(target.pod for target in targets)
        self._scheduler.note_evicted(going, time.monotonic())
        for done, target in enumerate(targets):
            try:
                self._evictor.evict(target)
            except kube.ApiError:
                broken = {going[other.pod.uid].gang for other in targets[:done]} - {""}
                with self._lock:
                    for other in (other for other in targets[done:] if going[other.pod.uid].gang in broken):
                        self._rest_of_gangs[other.pod.uid] = other
                self._scheduler.note_spared(
                    uid for uid in list(going)[done:] if going[uid].gang not in broken
                )
                raise

    def _evict_rest_of_gangs(self) -> None:
        """A gang that has lost some members would only hold its cards."""
        with self._lock:
            rest = list(self._rest_of_gangs.items()) if time.monotonic() >= self._retry_at else []
        for uid, eviction in rest:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            with kube.ignoring(evictions.BY_BUDGET):
                self._evictor.evict(eviction)
                with self._lock:
                    self._rest_of_gangs.pop(uid, None)
