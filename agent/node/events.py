"""The agent's Events, each also logged."""

import logging

from gpuslice.api import objects
from gpuslice.k8s import kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

SOURCE = "gpuslice-agent"


class Reporter:
    """Never raises. Each method says whether the Event was stored."""

    def __init__(self, api: kube.Client, node: str) -> None:
        self._api = api
        # `kubectl describe node` also looks for the name in the place of the UID, as the kubelet writes it.
        self._node = objects.Metadata(name=node, uid=node)

    def warn(self, pod: objects.Pod, reason: str, message: str) -> bool:
        log.warning("%s: %s", reason, message, extra=logs.about(pod))
        return self._store("Pod", pod.metadata, reason, message)

    def warn_node(self, reason: str, message: str) -> bool:
        log.warning("%s: %s", reason, message)
        return self._store("Node", self._node, reason, message)

    def _store(self, kind: str, about: objects.Metadata, reason: str, message: str) -> bool:
        try:
            self._api.event(kind, about, reason=reason, message=message, source=SOURCE)
        except kube.ApiError as error:
            log.warning("cannot record that as an Event: %s", error)
            return False
        return True
