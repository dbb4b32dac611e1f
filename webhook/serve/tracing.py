"""Logs each admission under the pod's UID, which the API server assigns only after the webhook has answered.

So the webhook remembers what it admitted, and watches for those pods to be stored. Pods with generated names
cannot be told apart, so a replica logs each one that is like one it has just admitted. Two replicas may
then both log a pod, but none goes without a line.
"""

import logging
import threading
import time
from collections.abc import Callable

from gpuslice.api import names, objects
from gpuslice.k8s import informer, kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

_REMEMBERED = 4096
_REMEMBERED_SECONDS = 60.0  # by then the API server has stored the pod or given up
_UNBOUND = {"fieldSelector": f"spec.schedulerName={names.SCHEDULER},spec.nodeName="}


class _Metadata(objects.Metadata):
    generate_name: str = ""


class _Pod(objects.Object):
    metadata: _Metadata


class Trail:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._expected: dict[int, tuple[str, float]] = {}  # the policy and the time, oldest first
        self._seen: set[str] = set()

    def follow(self, api: kube.Client) -> None:
        informer.Watch(api, "/api/v1/pods", _Pod, self, _UNBOUND).start()

    def admitted(self, namespace: str, name: str, intent: str, policy: str) -> None:
        """`name` is the pod's, or the start of the one that will be generated."""
        with self._lock:
            key = hash((namespace, name, intent))  # not the texts, which nobody has bounded yet
            self._expected.pop(key, None)
            self._expected[key] = (policy, self._clock())
            if len(self._expected) > _REMEMBERED:
                del self._expected[next(iter(self._expected))]

    def put(self, pod: _Pod, /) -> None:
        metadata = pod.metadata
        intent = metadata.annotations.get(names.INTENT, "")
        keys = [hash((metadata.namespace, name, intent)) for name in (metadata.name, metadata.generate_name)]
        with self._lock:
            key = next((each for each in keys if each in self._expected), None)
            known = metadata.uid in self._seen
            self._seen.add(metadata.uid)
            if known or key is None:
                return
            policy, admitted_at = self._expected[key]
        if self._clock() - admitted_at <= _REMEMBERED_SECONDS:
            log.info("admitted with %s under policy %r", intent, policy, extra=logs.about(pod))

    def remove(self, pod: objects.Object, /) -> None:
        with self._lock:
            self._seen.discard(pod.metadata.uid)
