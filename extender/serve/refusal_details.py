"""Adds figures to a waiting pod's reason, and keeps them as they were for as long as the reason stands.

kube-scheduler rewrites a pod's status whenever the text changes, which would be with every neighbour.
"""

import logging
import threading
from collections.abc import MutableMapping

import cachetools

from extender.framework import pod_requests
from extender.scheduler import cycle
from gpuslice.api import objects, reasons
from gpuslice.server import logs

log = logging.getLogger(__name__)

_MOST_PODS = 20_000
_FRESH_SECONDS = 300


class Details:
    def __init__(self, scheduler: cycle.Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = threading.Lock()
        # By UID: the node, its reason, and that reason with figures.
        self._told: MutableMapping[str, tuple[str, str, str]] = cachetools.TTLCache(
            _MOST_PODS, _FRESH_SECONDS
        )

    def add(self, pod: objects.Pod, refused: dict[str, str], request: pod_requests.Request | None) -> None:
        """Changes the reason of the node that came nearest."""
        uid, nearest = pod.metadata.uid, reasons.nearest(refused.values())
        with self._lock:
            node, reason, text = self._told.get(uid, ("", "", ""))
        if not (nearest and refused.get(node) == reason == nearest.value):
            before, found = text, self._scheduler.explain(pod, refused, request)
            node = next(
                iter(found or (name for name in refused if not nearest or refused[name] == nearest.value))
            )
            text = found.get(node, refused[node])
            with self._lock:
                self._told[uid] = (node, refused[node], text)
            if text != before:
                log.info("waits: %s", text, extra=logs.about(pod))
        refused[node] = text
