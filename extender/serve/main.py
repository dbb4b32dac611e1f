"""Connects the scheduling cycle to a cluster: the watches that feed it and the writes that follow from it."""

import contextlib
import datetime
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from extender.cache import reservations
from extender.controllers import claim_allocator, defragmenter, idle_shares, resizer, unhealthy_cards
from extender.framework import pod_info, pod_requests
from extender.scheduler import coscheduling, cycle, pod_groups
from extender.serve import (
    cache_sync,
    evictor,
    leader,
    metrics,
    pending_metrics,
    rejected_pods,
    related_objects,
    scale_up,
    waiting_pods,
)
from gpuslice import errors
from gpuslice.api import attachments, names, node_groups, objects, pod_allocations, records
from gpuslice.k8s import evictions, informer, kube, resource_quotas
from gpuslice.server import logs, loops
from gpuslice.text import spelling
from policies.api import policy_set
from policies.cache import policy_informer

log = logging.getLogger(__name__)

SOURCE = names.EXTENDER
_TICK_SECONDS = 0.2
_POLICY_WAIT_SECONDS = 60
_GANG_WRITERS = 8


class Service:
    def __init__(
        self,
        api: kube.Client,
        namespace: str,
        own_pod: str | None = None,
        groups: Sequence[node_groups.NodeGroup] = (),
        placeholder_image: str = "",
        step_aside: Callable[[], None] = lambda: None,
        claims: bool = False,
    ) -> None:
        """`step_aside` is called by a request that will wait, so that the server takes on another."""
        self._step_aside, self._gang_writers = step_aside, threading.Semaphore(_GANG_WRITERS)
        self._api = api
        self._barrier = cache_sync.Barrier(api, objects.Metadata(own_pod, namespace)) if own_pod else None
        self._started = datetime.datetime.now(datetime.UTC)
        self._policies = policies = policy_informer.follow(api, namespace, event_source=SOURCE)
        self.scheduler = scheduler = cycle.Scheduler(
            lambda: policies.cached, time.time() - time.monotonic(), defer_searches=True
        )

        def in_force() -> policy_set.PolicySet:
            return policies.cached

        careful = evictions.Evictor(api, SOURCE, lambda: in_force().settings.max_evictions_per_hour)
        self.preemptor = evictor.Preemptor(api, scheduler, SOURCE, careful)
        budgets = functools.partial(related_objects.budgets, api)
        self._defragmenter = defragmenter.Defragmenter(
            api, namespace, scheduler, in_force, careful, self.preemptor.carry_out, budgets
        )
        self._pending = pending_metrics.Pods()
        leadership = leader.Leadership(api, namespace, own_pod)

        def is_active() -> bool:
            return leadership.leads() and not self.not_ready()

        self._waiting = waiting_pods.Controller(api, scheduler, self.preemptor, is_active, self._defragmenter)
        self.metrics_page = metrics.page(scheduler, self._pending, lambda: policies.problems, is_active)
        nodes = informer.Callbacks(scheduler.put_node, scheduler.remove_node)
        pods = informer.Callbacks(self._put_pod, self._remove_pod)
        attach_pods = informer.Callbacks(self._put_attach_pod, scheduler.remove_attach_pod)
        self._quotas, self._quota_lock = resource_quotas.Quotas(api), threading.Lock()
        self._watches: dict[str, informer.Watch[Any]] = {
            "quotas": self._quotas.watch,
            "nodes": informer.Watch(api, "/api/v1/nodes", objects.Node, nodes),
            "pods": informer.Watch(api, "/api/v1/pods", pending_metrics.Pod, pods, objects.UNFINISHED),
            "attach pods": informer.Watch(api, "/api/v1/pods", objects.Pod, attach_pods, attachments.HOLDERS),
        }
        self._claims = claim_allocator.Allocator(api, step_aside) if claims else None
        if self._claims:
            self._watches["ResourceClaims"] = self._claims.watch
        self._pods_were_listed = False
        self._stopped = threading.Event()
        for watch in self._watches.values():
            watch.start()
        profiles = names.SCHEDULERS if claims else [names.SCHEDULER]
        self._rejected = [rejected_pods.Handler(api, profile).watch.start() for profile in profiles]
        self.preemptor.start(self._stopped)
        self._waiting.start(self._stopped)
        self._defragmenter.watch.start()
        for controller in (
            resizer.Resizer(
                api,
                namespace,
                scheduler,
                self._within_resource_quotas,
                lambda: is_active() and not self.behind(),
            ),
            idle_shares.Controller(api, namespace, scheduler, in_force, careful, is_active, budgets),
            unhealthy_cards.Controller(api, scheduler, in_force, careful, is_active),
        ):
            controller.start(self._stopped)
        if groups:
            scale_up.Controller(
                api, scheduler, groups, placeholder_image, is_active, self.claim_obstacle
            ).start(self._stopped)
        loops.Loop("searching", self._search, self._stopped, every=_TICK_SECONDS).start()
        loops.Loop("housekeeping", self._keep_house, self._stopped, every=_TICK_SECONDS).start()

    def stop(self) -> None:
        self._stopped.set()
        self._policies.stop()
        for watch in (*self._watches.values(), *self._rejected, self._defragmenter.watch):
            watch.stop()

    def not_ready(self) -> str | None:
        behind = [] if self._policies.synced.is_set() else ["policies"]
        behind += [what for what, watch in self._watches.items() if not watch.synced.is_set()]
        return f"gpuslice is still reading the cluster's {' and '.join(behind)}" if behind else None

    def behind(self) -> str | None:
        """Why the scheduler cannot be answered now, or None."""
        return self.not_ready() or (self._barrier.behind() if self._barrier else None)

    def fetch_namespace(self, name: str) -> str | None:
        """Why its labels cannot be read, or None."""
        try:
            self._policies.fetch_namespace(name)
        except kube.ApiError as error:
            return f"gpuslice cannot read the labels of namespace {name}, which choose the policy: {error}"
        return None

    def claim_obstacle(self, pod: objects.Pod) -> str | None:
        """Why the pod's ResourceClaims cannot be allocated, or None."""
        return self._claims.obstacle(pod) if self._claims else "ResourceClaims are off; set claims.enabled"

    def bind(self, uid: str, node: str, namespace: str = "", name: str = "") -> None:
        """Given its name, a pod whose reservation has expired is still bound if the node has room."""
        try:
            try:
                begun = self.scheduler.begin_bind(uid, node, time.monotonic())
            except cycle.NotReserved:
                if not name:
                    raise
                self._reserve_again(objects.Metadata(name, namespace, uid), node)
                begun = self.scheduler.begin_bind(uid, node, time.monotonic())
        except coscheduling.Waits as waits:
            self._bind_with_gang(uid, node, waits.attempt)
        else:
            self._send_binding(*begun)

    def _bind_with_gang(self, uid: str, node: str, attempt: pod_groups.Attempt) -> None:
        self._step_aside()
        attempt.decided.wait(max(attempt.deadline - time.monotonic(), 0))
        if not attempt.decided.is_set():
            self.scheduler.expire(time.monotonic())
        if attempt.problem:
            raise cycle.Refusal(attempt.problem)
        with self._gang_writers:
            self._send_binding(*self.scheduler.begin_bind(uid, node, time.monotonic()))

    def _send_binding(self, pod: objects.Pod, choice: pod_info.Choice) -> None:
        uid, node = pod.metadata.uid, choice.node
        placement = records.encode(choice.placement)
        annotations = {names.PLACEMENT: placement, **_for_variables(pod, choice.placement)}
        if objects.annotation_bytes(pod.metadata.annotations | annotations) > objects.MOST_ANNOTATION_BYTES:
            # A Binding is not checked against that limit, and the pod could never be written again.
            self.scheduler.end_bind(uid, rejected=True)
            raise cycle.Refusal(
                "with its placement, the pod's annotations would be over 256 KiB; shorten them"
            )
        self._pending.begin_bind(uid)
        claims = self._claims if pod.spec.has_our_claims else None
        try:
            if claims:
                claims.wait_for_claims(pod)
            with self._within_resource_quotas(pod):
                if claims:
                    claims.allocate(pod, choice)
                self._api.bind(pod.metadata, node, annotations if choice.placement.containers else {})
        except (kube.ApiError, resource_quotas.Exceeded, cycle.Refusal) as error:
            self.scheduler.end_bind(uid, rejected=not isinstance(error, kube.ApiError) or error.definite)
            self._pending.fail_bind(uid)
            log.warning("cannot bind to %s: %s", node, error, extra=logs.about(pod))
            raise cycle.Refusal(str(error)) from error
        self.scheduler.end_bind(uid, rejected=False)
        log.info("bound to %s with %s", node, placement, extra=logs.about(pod))
        if named := pod.metadata.annotations.get(names.REPLACED_SCHEDULER):
            text = f"gpuslice placed this pod, so the queues of {spelling.quote(named)} did not apply"
            self._api.try_event("Pod", pod.metadata, "SchedulerReplaced", text, SOURCE)

    @contextlib.contextmanager
    def _within_resource_quotas(
        self, pod: objects.Pod, grown: records.Placement | None = None
    ) -> Iterator[None]:
        """The webhook has checked too, but pods that are created at once do not see each other there."""
        namespace, uid = pod.metadata.namespace, pod.metadata.uid
        with contextlib.ExitStack() as held:
            try:
                if pod.gpu_containers and (quotas := self._quotas.of(namespace)):
                    held.enter_context(self._quota_lock)
                    pods = self._quotas.pods(namespace)
                    gang = self.scheduler.bound_together(uid)  # so that all members pass, or none
                    bound = [other for other in pods if other.spec.node_name or other.metadata.uid in gang]
                    renamed = self._policies.current.settings.resource_names.items()
                    for live in pods:
                        if live.metadata.uid == uid and not live.spec.node_name:
                            resource_quotas.check(live, quotas, lambda: bound, dict(renamed))
                        elif live.metadata.uid == uid and grown:
                            resource_quotas.check_growth(live, grown, quotas, pods, dict(renamed))
            except kube.ApiError as error:
                raise resource_quotas.Exceeded(
                    f"its namespace's quotas cannot be counted: {error}"
                ) from error
            yield

    def ledger_page(self) -> dict[str, object]:
        claims = [
            {
                "uid": f"nomination/{uid}" if kind is reservations.Kind.NOMINATED else uid,
                "pod": f"{claim.namespace}/{claim.name}",
                "node": claim.node,
                "hold": kind is reservations.Kind.ASSUMED,
                "cards": None if claim.cards is None else _loads(claim.cards),
            }
            for uid, claim, kind in self.scheduler.allocations()
        ]
        return {"started": self._started, "claims": claims}

    def _reserve_again(self, pod: objects.Metadata, node: str) -> None:
        expired = "the pod's reservation has expired"
        try:
            live = self._api.find(kube.pod_path(pod), objects.Pod)
        except kube.ApiError as error:
            raise cycle.Refusal(f"{expired}, and it cannot be read: {error}") from error
        if not live or live.metadata.uid != pod.uid or live.spec.node_name:
            raise cycle.Refusal("the pod is already bound or gone")
        if why := self.scheduler.filter(live, [node], time.monotonic()).refused.get(node):
            raise cycle.Refusal(f"{expired}, and node {node} cannot take it now: {why}")

    def _put_pod(self, pod: pending_metrics.Pod) -> None:
        self._wait_for_policies()
        self._waiting.put(pod)
        self.scheduler.put_pod(pod)
        self.preemptor.notice(pod)
        if self._barrier:
            self._barrier.notice(pod)
        was_pending = pod.metadata.uid in self._pending
        if (waited := self._pending.put(pod, time.time())) is not None:
            metrics.CREATION_TO_BIND.observe(waited)
        self._pods_were_listed |= self._watches["pods"].synced.is_set()
        if self._pods_were_listed and not was_pending and pod.metadata.uid in self._pending:
            self._log_admission(pod)

    def _log_admission(self, pod: objects.Pod) -> None:
        """The webhook cannot log this under the pod's UID, which is assigned only after it has answered."""
        try:
            policy = f"policy {self.scheduler.resolve(pod).policy.name!r}"
        except pod_requests.Unplaceable as error:
            policy = f"a policy that cannot be applied: {error}"
        intent = pod.metadata.annotations.get(names.INTENT, "no GPU")
        log.info("admitted with %s under %s", intent, policy, extra=logs.about(pod))

    def _remove_pod(self, pod: objects.Object) -> None:
        self._waiting.remove(pod.metadata.uid)
        self.scheduler.remove_pod(pod)
        self._pending.remove(pod.metadata.uid)

    def _put_attach_pod(self, pod: objects.Pod) -> None:
        self._wait_for_policies()
        self.scheduler.put_attach_pod(pod)

    def _wait_for_policies(self) -> None:
        """A pod's demand is learned under its policy. An endless wait would look like a dead watch."""
        if not self._policies.synced.wait(_POLICY_WAIT_SECONDS):
            raise errors.UserError("the policies have not been read yet")

    def _search(self) -> None:
        while self.scheduler.search(time.monotonic()) and not self._stopped.is_set():
            pass

    def _keep_house(self) -> None:
        now = time.monotonic()
        self.scheduler.expire(time.time(), reservations.Kind.NOMINATED)
        self._for_each(self.scheduler.expire(now), self._settle, "check whether the pod was bound")
        self._for_each(self.scheduler.pods_to_wake(now), self._wake, "wake the pod")
        if self._claims:
            self._for_each(self._claims.pods_to_wake(), self._wake, "wake the pod")
        if not self.not_ready():
            self.scheduler.recount()
            self._for_each(self.scheduler.orphaned_attach_pods(), self._release, "release the attach pod")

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
        live = self._api.find(kube.pod_path(pod.metadata), objects.Pod)
        self.scheduler.settle(pod.metadata.uid, live, asked_at)

    def _release(self, pod: objects.Pod) -> None:
        self._api.set_finalizers(
            pod.metadata, [name for name in pod.metadata.finalizers if name != names.IN_USE]
        )

    def _wake(self, pod: objects.Pod) -> None:
        with kube.ignoring(409, 422):  # its name now belongs to another pod
            with kube.ignoring(404):
                mark = {names.RETRY: f"{time.time():.3f}"}
                self._api.annotate(kube.pod_path(pod.metadata), mark, uid=pod.metadata.uid)
                return
            self.scheduler.remove_pod(pod)  # its last filter came after the watch had reported its end


def _for_variables(pod: objects.Pod, placement: records.Placement) -> dict[str, str]:
    """The annotations that the webhook has made the containers' variables read."""
    found = {}
    inits = {container.name for container in pod.spec.init_containers}
    for container, shares in placement.containers.items():
        found[names.DEVICES_PREFIX + container] = ",".join(share.uuid for share in shares)
        if container in inits:
            found[names.MEMORY_PREFIX + container] = ",".join(str(share.memory_mib) for share in shares)
            found[names.CORE_PREFIX + container] = ",".join(str(share.core) for share in shares)
    return found


def _loads(cards: dict[str, pod_allocations.CardAmount]) -> dict[str, dict[str, int]]:
    return {
        uuid: {"memoryMiB": load.memory_mib, "core": load.core, "containers": load.containers}
        for uuid, load in cards.items()
    }
