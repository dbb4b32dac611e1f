"""Answers requests to resize. It goes ahead once the node's agent has seen the request, and agrees."""

import contextlib
import datetime
import logging
import threading
import time
import urllib.parse
from collections.abc import Callable

from extender.scheduler import cycle, resizes
from gpuslice.api import names, objects, records, usage_reports
from gpuslice.k8s import kube, resource_quotas
from gpuslice.server import logs, loops
from gpuslice.text import units

log = logging.getLogger(__name__)

REASON = "Resized"

_TICK_SECONDS = 0.25
_AGENT_SECONDS, _RETRY_SECONDS = 30.0, 2.0

# Raises `Exceeded` unless the pod may have this placement, and lets no other pod in until it is left.
WithinQuotas = Callable[[objects.Pod, records.Placement], contextlib.AbstractContextManager[None]]


class Resizer:
    def __init__(
        self,
        api: kube.Client,
        namespace: str,
        scheduler: cycle.Scheduler,
        within_quotas: WithinQuotas,
        active: Callable[[], bool],
    ) -> None:
        self._api, self._scheduler, self._within_quotas, self._active = api, scheduler, within_quotas, active
        self._leases = usage_reports.leases(namespace)
        self._first_seen: dict[tuple[str, str], float] = {}
        self._failed: dict[tuple[str, str], float] = {}  # when
        self._in_doubt: set[tuple[str, str]] = set()  # an unanswered write may still take effect

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("resizing", self.step, stopped, _TICK_SECONDS).start()

    def step(self) -> None:
        pods, now = self._scheduler.pods_to_resize(), time.monotonic()
        if not (pods and self._active()):
            self._first_seen = {}
            return
        self._first_seen = {key: self._first_seen.get(key, now) for key in map(_request_key, pods)}
        self._failed = {key: at for key, at in self._failed.items() if key in self._first_seen}
        self._in_doubt &= self._first_seen.keys()
        for pod in pods:
            if now < self._failed.get(_request_key(pod), -_RETRY_SECONDS) + _RETRY_SECONDS:
                continue
            try:
                self._answer(pod, now)
            except kube.ApiError as error:  # one pod that cannot be written must not hold up the others
                if error.status not in (404, 409):  # it has changed or gone, which the watch will say
                    self._failed[_request_key(pod)] = now
                    log.warning("cannot resize now: %s", error, extra=logs.about(pod))

    def _answer(self, pod: objects.Pod, now: float) -> None:
        request = pod.record(records.Resize)
        try:
            if not request:
                raise cycle.Refusal(f"{names.RESIZE} is unreadable; use `gpuslice resize`")
            if self._agent_agrees(pod, request, now - self._first_seen[_request_key(pod)]):
                self._resize(pod, request, now)
        except (cycle.Refusal, resource_quotas.Exceeded) as refusal:
            if _request_key(pod) not in self._in_doubt:
                self._scheduler.cancel_resize(pod)
            self._refuse(pod, request.id if request else "", str(refusal))

    def _agent_agrees(self, pod: objects.Pod, request: records.Resize, waited: float) -> bool:
        """False while it has not answered. Raises `Refusal`."""
        node = pod.spec.node_name
        lease = self._api.find(f"{self._leases}/{urllib.parse.quote(node, safe='')}", usage_reports.Lease)
        usage = lease and lease.usage(datetime.datetime.now(datetime.UTC))
        for check in usage.resizes if usage else ():
            if (check.uid, check.answers) == (pod.metadata.uid, request.id):
                if check.problem:
                    raise cycle.Refusal(check.problem)
                return True
        if waited > _AGENT_SECONDS:
            raise cycle.Refusal(
                f"the agent on {node} did not answer in {_AGENT_SECONDS:g} s; it may be down, "
                "or of a release that cannot resize; run `gpuslice doctor`"
            )
        return False

    def _resize(self, pod: objects.Pod, request: records.Resize, now: float) -> None:
        if not (placement := self._scheduler.begin_resize(pod, request, now)):
            return
        old = pod.record(records.Placement)
        annotations = {names.PLACEMENT: records.encode(placement), **_answer(request.id, "")}
        growth = old and resizes.grows(old, request)
        with self._within_quotas(pod, placement) if growth else contextlib.nullcontext():
            try:
                self._api.annotate_unchanged(kube.pod_path(pod.metadata), pod.metadata, annotations)
            except kube.ApiError as error:
                if error.definite and error.status not in (404, 409, 429):
                    raise cycle.Refusal(f"its placement cannot be written: {error}") from error
                if not error.definite:
                    self._in_doubt.add(_request_key(pod))
                raise
        message = (
            f"Container {request.container} now has {units.format_mib(request.memory_mib)} of GPU memory"
        )
        log.info("%s", message, extra=logs.about(pod))
        self._api.event(
            "Pod", pod.metadata, reason=REASON, message=message, source=names.EXTENDER, warning=False
        )

    def _refuse(self, pod: objects.Pod, answers: str, problem: str) -> None:
        """The write makes a new version of the pod, with which the ledger goes back to the old size."""
        self._api.annotate_unchanged(kube.pod_path(pod.metadata), pod.metadata, _answer(answers, problem))
        log.info("not resized: %s", problem, extra=logs.about(pod))


def _request_key(pod: objects.Pod) -> tuple[str, str]:
    return pod.metadata.uid, pod.metadata.annotations[names.RESIZE]


def _answer(answers: str, problem: str) -> dict[str, str | None]:
    return {names.RESIZE: None, names.RESIZED: records.encode(records.Resized(answers, problem))}
