"""Notes since when each container has used next to none of its compute."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import NamedTuple

import cachetools
import msgspec

from gpuslice.api import objects, pod_allocations, usage_reports
from gpuslice.k8s import kube
from policies.api import policy_set, schema

_LONGEST_GAP_SECONDS = 10.0  # nothing is known of a longer one
_MOST_PODS, _POLICY_SECONDS = 4096, 30  # finding a pod's policy may cost a call to the API server


class _Idle(NamedTuple):
    since: int
    peak: float  # in percent. It is kept because the policy's threshold may change.


class Tracker:
    """It keeps nothing on disk: the time for which no agent measured does not count as idle."""

    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self._policies = policies
        self._idle: dict[tuple[str, str, str], _Idle] = {}
        self._last = 0.0
        self._thresholds: MutableMapping[str, int] = cachetools.TTLCache(_MOST_PODS, _POLICY_SECONDS)

    def step(
        self, uses: tuple[usage_reports.Use, ...], pods: Mapping[str, objects.Pod], now: float
    ) -> tuple[usage_reports.Use, ...]:
        """Adds `idle_since`. `pods` are by UID, and `now` is in seconds since 1970."""
        before = self._idle if abs(now - self._last) <= _LONGEST_GAP_SECONDS else {}
        self._idle, self._last, found = {}, now, []
        for use in uses:
            key = use.uid, use.container, use.uuid
            percent = 100 * use.used_core / (use.granted_core or pod_allocations.WHOLE_CORE)
            since, peak = before.get(key) or (int(now), 0)
            idle = _Idle(since, max(peak, percent))
            if use.core_known and (not idle.peak or idle.peak < self._threshold(pods[use.uid])):
                self._idle[key] = idle
            found.append(msgspec.structs.replace(use, idle_since=since) if key in self._idle else use)
        return tuple(found)

    def _threshold(self, pod: objects.Pod) -> int:
        policies, metadata = self._policies(), pod.metadata
        if not any(policy.idle for policy in policies.placements):
            return schema.IDLE_BELOW
        if (found := self._thresholds.get(metadata.uid)) is None:
            try:
                idle = policies.placement_for(metadata.namespace, metadata.labels).idle
                found = idle.below if idle else schema.IDLE_BELOW
            except kube.ApiError:
                found = 0  # in doubt, it is busy
            self._thresholds[metadata.uid] = found
        return found
