"""The one way in which the extender and the commands evict pods."""

import collections
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import NamedTuple

import cachetools

from gpuslice import errors
from gpuslice.api import disruptions, objects
from gpuslice.k8s import kube

log = logging.getLogger(__name__)

BY_BUDGET = 429  # the status with which the API server refuses for a disruption budget

_HOUR = 3600
_MOST_REMEMBERED, _REMEMBERED_SECONDS = 10_000, 60


class Eviction(NamedTuple):
    pod: objects.Metadata
    reason: str  # this and the message go into the pod's Event
    message: str


class Withheld(errors.UserError):
    """An annotation or the rate limit forbids an optional eviction."""


class Evictor:
    """It uses the eviction API, so disruption budgets always hold. Thread-safe."""

    def __init__(
        self,
        api: kube.Client,
        source: str,
        per_hour: Callable[[], float] = lambda: math.inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._api, self._source, self._per_hour, self._clock = api, source, per_hour, clock
        self._lock = threading.Lock()
        self._optional: collections.deque[float] = collections.deque()  # when, within the last hour
        self._evicted: MutableMapping[str, bool] = cachetools.TTLCache(_MOST_REMEMBERED, _REMEMBERED_SECONDS)

    def check(self, pods: Iterable[objects.Metadata]) -> None:
        """A dry run, so that no pod goes for nothing because a later one is protected. Raises `ApiError`."""
        for pod in pods:
            self._api.evict(pod, dry_run=True)

    def admit(self, pods: Sequence[objects.Metadata], *, dry_run: bool = False, planned: int = 0) -> None:
        """For evictions that nobody has a right to, as for defragmenting and of idle pods.

        It adds the annotations and the rate limit to `check`, and counts the pods unless it is a dry run.
        `planned` is the number that earlier dry runs have let pass. Raises `Withheld` or `ApiError`.
        """
        for pod in pods:
            if annotation := disruptions.protection(pod):
                raise Withheld(f"pod {pod.namespace}/{pod.name} has the annotation {annotation}")
        self._count(len(pods) + planned, keep=False)
        self.check(pods)
        self._count(len(pods), keep=not dry_run)

    def uncount(self) -> None:
        """For a pod that was admitted, and then stayed."""
        with self._lock:
            if self._optional:
                self._optional.pop()

    def evict(self, eviction: Eviction) -> None:
        """Raises `ApiError`."""
        pod = eviction.pod
        self._api.evict(pod)
        with self._lock:
            self._evicted[pod.uid] = True
        log.info("%s", eviction.message, extra={"pod": f"{pod.namespace}/{pod.name}", "uid": pod.uid})
        self._api.try_event("Pod", pod, eviction.reason, eviction.message, self._source)

    def has_evicted(self, uid: str) -> bool:
        """A moment ago, so that a watch may not show it yet."""
        with self._lock:
            return uid in self._evicted

    def _count(self, count: int, *, keep: bool) -> None:
        now, most = self._clock(), self._per_hour()
        with self._lock:
            while self._optional and self._optional[0] <= now - _HOUR:
                self._optional.popleft()
            if len(self._optional) + count > most:
                raise Withheld(
                    f"that would pass maxEvictionsPerHour: {most:g} in the Settings, with "
                    f"{len(self._optional)} evicted in the last hour; wait, or raise it"
                )
            self._optional.extend([now] * count * keep)
