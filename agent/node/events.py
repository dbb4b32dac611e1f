"""Records the agent's Events, and logs them too."""

import logging
import time

from gpuslice.api import objects
from gpuslice.k8s import kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

SOURCE = "gpuslice-agent"

_SLOW_SECONDS = 5.0


class Reporter:
    """Never raises. Each method says whether the Event was stored."""

    def __init__(self, api: kube.Client, node: str) -> None:
        self._api = api
        # `kubectl describe node` also looks for the name in the place of the UID, as the kubelet writes it.
        self._node = objects.Metadata(name=node, uid=node)
        self._paused_until = 0.0

    def warn(self, pod: objects.Pod, reason: str, message: str) -> bool:
        log.warning("%s: %s", reason, message, extra=logs.about(pod))
        return self._store("Pod", pod.metadata, reason, message)

    def warn_node(self, reason: str, message: str) -> bool:
        log.warning("%s: %s", reason, message)
        return self._store("Node", self._node, reason, message)

    def _store(self, kind: str, about: objects.Metadata, reason: str, message: str) -> bool:
        if (start := time.monotonic()) < self._paused_until:
            return False
        stored = self._api.try_event(kind, about, reason, message, SOURCE)
        # A loop that sat through one timeout for each of many pods would count as dead.
        if not stored and time.monotonic() - start > _SLOW_SECONDS:
            self._paused_until = time.monotonic() + _SLOW_SECONDS
        return stored
