"""Connects the scheduling cycle to a cluster: the watches that feed it and the writes that follow from it."""

import datetime
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from extender.scheduler import attach_pods, cycle
from extender.serve import cache_sync, evictor, leader, metrics, pending_metrics
from gpuslice.api import attachments, names, objects, pod_allocations, records
from gpuslice.k8s import informer, kube
from gpuslice.server import logs
from policies.cache import policy_informer

T = TypeVar("T", bound=objects.Object)

log = logging.getLogger(__name__)

SOURCE = "gpuslice-extender"
_TICK_SECONDS = 0.2


class _Feed(NamedTuple, Generic[T]):
    put: Callable[[T], None]
    remove: Callable[[objects.Object], None]


class Service:
    def __init__(self, api: kube.Client, namespace: str, own_pod: str | None = None) -> None:
        self._api = api
        self._barrier = cache_sync.Barrier(api, objects.Metadata(own_pod, namespace)) if own_pod else None
        self._started = datetime.datetime.now(datetime.UTC)
        self._policies = policies = policy_informer.follow(api, namespace, event_source=SOURCE)
        self.scheduler = scheduler = cycle.Scheduler(lambda: policies.cached)
        nodes = _Feed(scheduler.put_node, scheduler.remove_node)
        self.preemptor = evictor.Preemptor(api, scheduler, SOURCE)
        self._pending = pending_metrics.Pods()
        self._holders = attach_pods.Holders(scheduler)
        holders = _Feed(self._put_holder, self._holders.remove)
        pods = _Feed(self._put_pod, self._remove_pod)
        leadership = leader.Leadership(api, namespace, own_pod)
        self.metrics_page = metrics.page(
            scheduler,
            self._pending,
            lambda: policies.problems,
            lambda: leadership.leads() and not self.not_ready(),
        )
        self._policies_read = policies.synced
        self._synced = {
            "policies": policies.synced,
            "nodes": informer.Watch(api, "/api/v1/nodes", objects.Node, nodes).start().synced,
            "pods": informer.Watch(api, "/api/v1/pods", pending_metrics.Pod, pods, objects.UNFINISHED)
            .start()
            .synced,
            "holders": informer.Watch(api, "/api/v1/pods", objects.Pod, holders, attachments.HOLDERS)
            .start()
            .synced,
        }
        self.preemptor.start()
        threading.Thread(target=self._keep_house, name="housekeeping", daemon=True).start()

    def not_ready(self) -> str | None:
        behind = [what for what, synced in self._synced.items() if not synced.is_set()]
        return f"gpuslice is still reading the cluster's {' and '.join(behind)}" if behind else None

    def behind(self) -> str | None:
        """Why the scheduler cannot be answered now, or None."""
        return self.not_ready() or (self._barrier.behind() if self._barrier else None)

    def fetch_namespace(self, name: str) -> str | None:
        """Why its labels cannot be read, or None. Never call it under the scheduler's lock."""
        try:
            self._policies.fetch_namespace(name)
        except kube.ApiError as error:
            return f"gpuslice cannot read the labels of namespace {name}, which choose the policy: {error}"
        return None

    def bind(self, uid: str, node: str, namespace: str = "", name: str = "") -> None:
        """Given its name, a pod whose hold has expired is still bound if the node has room."""
        try:
            pod, choice = self.scheduler.begin_bind(uid, node, time.monotonic())
        except cycle.NotHeld:
            if not name:
                raise
            self._hold_again(objects.Metadata(name, namespace, uid), node)
            pod, choice = self.scheduler.begin_bind(uid, node, time.monotonic())
        placement = records.encode(choice.placement)
        annotations = {names.PLACEMENT: placement, **_device_lists(choice.placement)}
        self._pending.begin_bind(uid)
        try:
            self._api.bind(pod.metadata, node, annotations if choice.placement.containers else {})
        except kube.ApiError as error:
            self.scheduler.end_bind(uid, rejected=error.definite)
            self._pending.fail_bind(uid)
            log.warning("cannot bind to %s: %s", node, error, extra=logs.about(pod))
            raise cycle.Refusal(str(error)) from error
        self.scheduler.end_bind(uid, rejected=False)
        log.info("bound to %s with %s", node, placement, extra=logs.about(pod))

    def ledger_page(self) -> dict[str, object]:
        with self.scheduler.lock:
            booked = [each for each in self.scheduler.ledger.claims.items() if each[1].cards != {}]
            held = set(self.scheduler.attempts)
        return {
            "started": self._started,
            "claims": [
                {
                    "uid": uid,
                    "pod": f"{claim.namespace}/{claim.name}",
                    "node": claim.node,
                    "hold": uid in held,
                    "cards": None if claim.cards is None else _loads(claim.cards),
                }
                for uid, claim in booked
            ],
        }

    def _hold_again(self, pod: objects.Metadata, node: str) -> None:
        try:
            live = self._read_pod(pod)
        except kube.ApiError as error:
            raise cycle.Refusal(f"the pod's hold has expired, and it cannot be read: {error}") from error
        if not live or live.metadata.uid != pod.uid or live.spec.node_name:
            raise cycle.Refusal("the pod is already bound or gone")
        if why := self.scheduler.filter(live, [node], time.monotonic()).refused.get(node):
            raise cycle.Refusal(f"the pod's hold has expired, and node {node} cannot take it now: {why}")

    def _read_pod(self, pod: objects.Metadata) -> objects.Pod | None:
        try:
            return self._api.read(kube.pod_path(pod), objects.Pod)
        except kube.ApiError as error:
            if error.status != 404:
                raise
            return None

    def _put_pod(self, pod: pending_metrics.Pod) -> None:
        self._policies_read.wait()  # a pod's demand is learned under its policy
        self.scheduler.put_pod(pod)
        self.preemptor.notice(pod)
        if self._barrier:
            self._barrier.notice(pod)
        if (waited := self._pending.put(pod, time.time())) is not None:
            metrics.CREATION_TO_BIND.observe(waited)

    def _remove_pod(self, pod: objects.Object) -> None:
        with self.scheduler.lock:
            if pod.metadata.uid not in self._holders:
                self.scheduler.remove_pod(pod)
        self._pending.remove(pod.metadata.uid)

    def _put_holder(self, pod: objects.Pod) -> None:
        self._policies_read.wait()
        self._holders.put(pod)

    def _keep_house(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            now = time.monotonic()
            try:
                with self.scheduler.lock:
                    self.scheduler.nominations.expire(time.time())
                    if not self.not_ready():
                        self.scheduler.ledger.fleet()  # counts what has changed, so that filter need not
                self._for_each(self.scheduler.expire(now), self._settle, "check on its hold")
                self._for_each(self.scheduler.waiting.ready(now), self._wake, "wake the pod")
                self._for_each(
                    [] if self.not_ready() else self._holders.orphans(), self._release, "release it"
                )
            except Exception:
                log.exception("housekeeping failed")

    def _for_each(self, pods: Iterable[objects.Pod], act: Callable[[objects.Pod], None], what: str) -> None:
        for pod in pods:
            try:
                act(pod)
            except kube.ApiError as error:
                log.warning("cannot %s: %s", what, error, extra=logs.about(pod))
                if not error.status:  # the API server is away, so the rest can wait for the next round
                    return

    def _settle(self, pod: objects.Pod) -> None:
        asked_at = time.monotonic()
        self.scheduler.settle(pod.metadata.uid, self._read_pod(pod.metadata), asked_at)

    def _release(self, holder: objects.Pod) -> None:
        self._api.set_finalizers(
            holder.metadata, [each for each in holder.metadata.finalizers if each != names.IN_USE]
        )

    def _wake(self, pod: objects.Pod) -> None:
        uid = pod.metadata.uid
        try:
            self._api.annotate(kube.pod_path(pod.metadata), {names.RETRY: f"{time.time():.3f}"}, uid=uid)
        except kube.ApiError as error:
            if error.status not in (404, 409, 422):  # gone, or its name now belongs to another pod
                raise


def _device_lists(placement: records.Placement) -> dict[str, str]:
    """The webhook makes each container's NVIDIA_VISIBLE_DEVICES read its cards from the pod."""
    return {
        names.DEVICES_PREFIX + container: ",".join(share.uuid for share in shares)
        for container, shares in placement.containers.items()
    }


def _loads(cards: dict[str, pod_allocations.Load]) -> dict[str, dict[str, int]]:
    return {
        uuid: {"memoryMiB": load.memory_mib, "core": load.core, "containers": load.containers}
        for uuid, load in cards.items()
    }
