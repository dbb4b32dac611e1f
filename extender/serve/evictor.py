"""Preemption by priority. kube-scheduler finds no victims on a node that only an extender refused."""

import logging
import queue
import threading
import time
from collections.abc import Mapping, Sequence

from extender.framework import pod_requests
from extender.preemption import disruption_budgets, victims
from extender.scheduler import cycle, post_filter
from gpuslice.api import names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

SPARE_SECONDS = 60  # a nomination lasts this much longer than its victims may take to end
_PROPOSAL_SECONDS = 10.0


class Preemptor:
    def __init__(self, api: kube.Client, scheduler: cycle.Scheduler, source: str) -> None:
        self._api = api
        self._scheduler = scheduler
        self._source = source
        self._queue: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._refused: dict[str, tuple[objects.Pod, Sequence[str]]] = {}
        # By UID: plans given to kube-scheduler, which picks one and evicts by itself.
        self._proposals: dict[str, tuple[float, dict[str, victims.Plan]]] = {}

    def start(self) -> None:
        threading.Thread(target=self._run, name="preemption", daemon=True).start()

    def consider(self, pod: objects.Pod, nodes: Sequence[str]) -> None:
        """For a pod that filter refused. Planning takes too long to keep the scheduler waiting."""
        if post_filter.may_preempt(self._scheduler, pod):
            self._refused[pod.metadata.uid] = (pod, nodes)
            self._queue.put(pod.metadata.uid)

    def amend(self, pod: objects.Pod, proposed: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Adds to the scheduler's victims on each node those that the cards need, or leaves the node out."""
        uid = pod.metadata.uid
        if not pod.gpu_containers:
            return {node: list(uids) for node, uids in proposed.items()}
        disruption = self._budgets()
        plans = {
            node: plan for node in proposed if (plan := self._plan(pod, {node: proposed[node]}, disruption))
        }
        with self._scheduler.lock:
            if uid in self._scheduler.nominations:
                return {}
            if plans:
                self._proposals[uid] = (time.monotonic() + _PROPOSAL_SECONDS, plans)
        return {node: [*proposed[node], *plan.victims] for node, plan in plans.items()}

    def notice(self, pod: objects.Pod) -> None:
        """Keeps the room once the scheduler has picked one of the proposals."""
        uid, node = pod.metadata.uid, pod.status.nominated_node_name
        if node and not pod.spec.node_name and node in self._proposals.get(uid, (0, {}))[1]:
            self._refused[uid] = (pod, [node])
            self._queue.put(uid)

    def step(self, uid: str) -> None:
        """Acts on one pod that `consider` or `notice` has queued."""
        if uid not in self._refused:
            return
        pod, nodes = self._refused.pop(uid)
        with self._scheduler.lock:
            now = time.monotonic()
            self._proposals = {key: each for key, each in self._proposals.items() if each[0] > now}
            picked = self._proposals.get(uid, (0, {}))[1].get(pod.status.nominated_node_name)
        if picked:
            self._nominate(pod, picked)
        elif post_filter.may_preempt(self._scheduler, pod):
            plan = self._plan(pod, dict.fromkeys(nodes, ()), self._budgets())
            if plan and self._nominate(pod, plan, unless_proposed=True):
                self._evict(pod, plan)

    def _run(self) -> None:
        while True:
            uid = self._queue.get()
            try:
                self.step(uid)
            except kube.ApiError as error:
                log.warning("preemption is given up for now: %s", error, extra={"uid": uid})
                with self._scheduler.lock:
                    self._scheduler.nominations.end(uid)
            except Exception:
                log.exception("preemption failed", extra={"uid": uid})

    def _budgets(self) -> list[disruption_budgets.Budget]:
        return list(
            informer.list_all(self._api, "/apis/policy/v1/poddisruptionbudgets", disruption_budgets.Budget)
        )

    def _plan(
        self,
        pod: objects.Pod,
        doomed: Mapping[str, Sequence[str]],
        disruption: Sequence[disruption_budgets.Budget],
    ) -> victims.Plan | None:
        try:
            demand, scenes = post_filter.scenes(self._scheduler, pod, doomed)
        except pod_requests.Unplaceable:
            return None
        return victims.choose(demand, scenes, self._scheduler.planner.policies(), disruption)

    def _nominate(self, pod: objects.Pod, plan: victims.Plan, *, unless_proposed: bool = False) -> bool:
        grace = max((each.grace_seconds for each in (plan.victims | plan.leaving).values()), default=0)
        nomination = records.Nomination(*plan.choice, expires=time.time() + grace + SPARE_SECONDS)
        with self._scheduler.lock:
            if unless_proposed and pod.metadata.uid in self._proposals:
                return False
            if not post_filter.nominate(self._scheduler, pod, nomination, plan):
                return False
        annotations = {names.NOMINATION: records.encode(nomination)}
        self._api.annotate(kube.pod_path(pod.metadata), annotations, uid=pod.metadata.uid)
        return True

    def _evict(self, pod: objects.Pod, plan: victims.Plan) -> None:
        targets = [objects.Metadata(claim.name, claim.namespace, uid) for uid, claim in plan.victims.items()]
        # A rehearsal comes first, so that no pod goes for nothing because a later one is protected.
        for target in targets:
            self._api.evict(target, dry_run=True)
        message = f"preempted by {pod.key}, of higher priority, for a card on {plan.choice.node}"
        for target in targets:
            self._api.evict(target, dry_run=False)
            log.info("evicted %s/%s", target.namespace, target.name, extra=logs.about(pod))
            try:
                self._api.event("Pod", target, reason="Preempted", message=message, source=self._source)
            except kube.ApiError as error:  # giving up now would have cost the victim its card for nothing
                log.warning("cannot record that as an Event: %s", error, extra=logs.about(pod))
