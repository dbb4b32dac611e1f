"""Reports containers that use more memory than they were granted, and evicts them where a policy says so."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping

from agent import metrics
from agent.node import events
from gpuslice.api import objects, usage_reports
from gpuslice.k8s import kube
from gpuslice.server import logs
from gpuslice.text import units
from policies.api import policy_set, schema

log = logging.getLogger(__name__)

OVER_SHARE = "OverShare"
NOT_GRANTED = "CardNotGranted"
EVICTED = "EvictedOverShare"
BLOCKED = "EvictionBlocked"

_REPORT_SECONDS = 2.0
_NO_POD_SECONDS = 30.0  # a new container's ID reaches its pod's status well before this
_REPEAT_SECONDS = 1800.0  # the API server keeps an Event for an hour
_RETRY_SECONDS = 10.0
_LONGEST_STEP_SECONDS = 3.0  # nothing is known of the rest of a longer gap
_NAMED_PIDS = 5

_Key = tuple[str, str, str]


@dataclasses.dataclass
class _Excess:
    """Time over the share is added and time within it subtracted, so a short dip does not reset it."""

    seconds: float = 0.0
    reported_at: float | None = None
    refused_at: float | None = None
    refusal: int | None = None
    evicted: bool = False


class Watchdog:
    def __init__(
        self, api: kube.Client, reporter: events.Reporter, policies: Callable[[], policy_set.PolicySet]
    ) -> None:
        self._api = api
        self._reporter = reporter
        self._policies = policies
        self._excesses: dict[_Key, _Excess] = {}
        self._last_step: float | None = None

    def step(self, usage: usage_reports.Usage, pods: Mapping[str, objects.Pod], now: float) -> None:
        """`pods` are by UID."""
        elapsed = 0.0 if self._last_step is None else min(now - self._last_step, _LONGEST_STEP_SECONDS)
        self._last_step = now
        over: set[_Key] = set()
        for use in (*usage.containers, *usage.strays):
            if use.used_mib <= use.granted_mib:
                continue
            pod = pods.get(use.uid)
            policy = self._policy(pod, attached=bool(use.granted_mib))
            if policy and use.used_mib > use.granted_mib + (
                policy.tolerance_mib(use.granted_mib) if use.granted_mib else 0
            ):
                key = (use.uid, use.container, use.uuid)
                over.add(key)
                excess = self._excesses.setdefault(key, _Excess(-elapsed))
                excess.seconds = min(excess.seconds + elapsed, max(policy.grace, _delay(pod)))
                self._act(excess, use, pod, policy, now)
        for key in self._excesses.keys() - over:
            self._excesses[key].seconds -= elapsed
            if self._excesses[key].seconds <= 0:
                del self._excesses[key]

    def _policy(self, pod: objects.Pod | None, *, attached: bool) -> schema.PlacementPolicy | None:
        """None for a pod that may use any card. Only a pod that holds a share is ever evicted."""
        if pod is None:
            return policy_set.NO_POLICY
        policies, metadata = self._policies(), pod.metadata
        if not (pod.gpu_containers or attached):
            return None if policies.exempts(metadata.namespace, metadata.labels) else policy_set.NO_POLICY
        try:
            return policies.placement_for(metadata.namespace, metadata.labels)
        except kube.ApiError as error:
            log.warning("cannot tell the pod's policy, so it stays: %s", error, extra=logs.about(pod))
            return policy_set.NO_POLICY

    def _act(
        self,
        excess: _Excess,
        use: usage_reports.Use,
        pod: objects.Pod | None,
        policy: schema.PlacementPolicy,
        now: float,
    ) -> None:
        if excess.evicted or (pod and pod.metadata.deletion_timestamp):
            return
        overdue = policy.enforce == "evict" and excess.seconds >= policy.grace
        if (overdue or excess.seconds >= _delay(pod)) and _due(excess.reported_at, _REPEAT_SECONDS, now):
            reason, message = OVER_SHARE if use.granted_mib else NOT_GRANTED, _report(use, policy)
            warn = functools.partial(self._reporter.warn, pod) if pod else self._reporter.warn_node
            if warn(reason, message):
                excess.reported_at, excess.refusal = now, None
        if pod and overdue and _due(excess.refused_at, _RETRY_SECONDS, now):
            self._evict(excess, use, pod, policy, now)

    def _evict(
        self,
        excess: _Excess,
        use: usage_reports.Use,
        pod: objects.Pod,
        policy: schema.PlacementPolicy,
        now: float,
    ) -> None:
        try:
            self._api.evict(pod.metadata)
        except kube.ApiError as error:
            excess.refused_at = now
            metrics.BLOCKED.inc()
            cause = "A disruption budget protects the pod" if error.status == 429 else "The eviction failed"
            message = (
                f"{_describe(use)}. {cause}, so it keeps running, and its neighbours may run out of memory. "
                f"The agent tries again every {_RETRY_SECONDS:g} s while this lasts. "
                f"The API server said: {error}"
            )
            if excess.refusal != error.status and self._reporter.warn(pod, BLOCKED, message):
                excess.refusal = error.status
            return
        excess.evicted = True
        metrics.EVICTED.inc()
        self._reporter.warn(pod, EVICTED, f"{_describe(use)}, so policy {policy.name!r} evicts the pod")


def _delay(pod: objects.Pod | None) -> float:
    """How long the excess must last before it is reported."""
    return _REPORT_SECONDS if pod else _NO_POD_SECONDS


def _due(last: float | None, seconds: float, now: float) -> bool:
    return last is None or now - last >= seconds


def _describe(use: usage_reports.Use) -> str:
    used = f"{units.format_mib(use.used_mib)} of card {use.uuid}"
    if not use.container:
        return f"Processes outside any pod (PID {', '.join(map(str, use.pids[:_NAMED_PIDS]))}) use {used}"
    granted = f"and was granted {units.format_mib(use.granted_mib)}"
    return (
        f"Container {use.container} uses {used}, {granted if use.granted_mib else 'which it was not given'}"
    )


def _report(use: usage_reports.Use, policy: schema.PlacementPolicy) -> str:
    if not use.container:
        return f"{_describe(use)}. gpuslice counts that as free; end them, or set a CardPolicy's reserve"
    fix = "Request more GPU memory, or use less" if use.granted_mib else "Request a share, or stop using it"
    if policy.enforce != "evict":
        return f"{_describe(use)}. {fix}"
    return (
        f"{_describe(use)}. {fix}: policy {policy.name!r} evicts after {units.format_seconds(policy.grace)}"
    )
