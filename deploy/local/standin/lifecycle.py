"""The kubelet's loop: admits the pods bound here one at a time, starts them, and ends them."""

import json
import logging
import queue
import threading
import time
from typing import Any

from agent.node import kubelet
from deploy.local.standin import devices, node, workloads
from gpuslice.api import objects
from gpuslice.k8s import informer, kube
from gpuslice.server import logs

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_PLUGIN_SECONDS = 3.0  # how long a restart waits for the plugins on record, before it admits pods
_POD_IS_GONE = (404, 409)


class _Pods:
    """Takes changes from the watch's thread, and acts on them in order on the caller's."""

    def __init__(self, api: kube.Client, manager: devices.Manager) -> None:
        self._api = api
        self._devices = manager
        self._changes: queue.SimpleQueue[tuple[str, workloads.Pod | None]] = queue.SimpleQueue()
        self._rejections: dict[str, str | None] = {}  # by UID, for each pod that has been through admission
        self._started: set[str] = set()
        self._retries: dict[str, tuple[float, workloads.Pod]] = {}
        self.seen: set[str] = set()

    def put(self, pod: workloads.Pod, /) -> None:
        self.seen.add(pod.metadata.uid)
        self._changes.put((pod.metadata.uid, pod))

    def remove(self, item: objects.Object, /) -> None:
        self.seen.discard(item.metadata.uid)
        self._changes.put((item.metadata.uid, None))

    def step(self) -> None:
        for due, waiting in list(self._retries.values()):
            if due <= time.monotonic():
                self._try(waiting)
        try:
            uid, pod = self._changes.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        if pod:
            self._try(pod)
            return
        self._devices.release(uid, deleted=True)
        self._started.discard(uid)
        self._rejections.pop(uid, None)
        self._retries.pop(uid, None)

    def _try(self, pod: workloads.Pod) -> None:
        self._retries.pop(pod.metadata.uid, None)
        try:
            self._sync(pod)
        except (kube.ApiError, devices.DeviceError) as error:
            if not (isinstance(error, kube.ApiError) and error.status in _POD_IS_GONE):
                log.warning("will try again: %s", error, extra=logs.about(pod))
                self._retries[pod.metadata.uid] = (time.monotonic() + _RETRY_SECONDS, pod)

    def _sync(self, pod: workloads.Pod) -> None:
        uid = pod.metadata.uid
        if uid not in self._rejections and not pod.finished:
            self._rejections[uid] = self._admit(pod)
        if pod.finished or pod.metadata.deletion_timestamp:
            self._devices.release(uid, deleted=False)
        if pod.metadata.deletion_timestamp:
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            self._api.request("DELETE", kube.pod_path(pod.metadata), options)
        elif pod.finished or pod.status.phase == "Running" or uid in self._started:
            return
        elif rejection := self._rejections[uid]:
            message = f"Pod was rejected: {rejection}"
            self._report(pod, {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message})
        else:
            self._start(pod)
            self._started.add(uid)

    def _admit(self, pod: workloads.Pod) -> str | None:
        try:
            self._devices.admit(pod)
        except devices.DeviceError as error:
            log.warning("UnexpectedAdmissionError: %s", error, extra=logs.about(pod))
            self._devices.release(pod.metadata.uid, deleted=False)
            return str(error)
        return None

    def _start(self, pod: workloads.Pod) -> None:
        uid = pod.metadata.uid
        environments = {
            container.name: workloads.environment(pod, container, self._devices.start(uid, container.name))
            for container in (*pod.spec.init_containers, *pod.spec.containers)
        }
        annotations = {workloads.ENVIRONMENT: json.dumps(environments)}
        self._report(pod, workloads.status(pod), annotations)

    def _report(
        self, pod: workloads.Pod, status: dict[str, Any], annotations: dict[str, str] | None = None
    ) -> None:
        """One write, so that no reader finds a running pod without its environment."""
        metadata = {"uid": pod.metadata.uid, "annotations": annotations or {}}
        self._api.patch(f"{kube.pod_path(pod.metadata)}/status", {"metadata": metadata, "status": status})


def run(api: kube.Client, name: str, paths: kubelet.Paths, stopped: threading.Event) -> None:
    with devices.Manager(paths).serving() as manager:
        node.register(api, name)
        pods = _Pods(api, manager)
        query = {"fieldSelector": f"spec.nodeName={name}"}
        watch = informer.Watch(api, "/api/v1/pods", workloads.Pod, pods, query).start()
        deadline = time.monotonic() + _PLUGIN_SECONDS

        def warming_up() -> bool:
            plugin_away = not all(healthy for _, healthy in manager.counts().values())
            return not watch.synced.is_set() or (plugin_away and time.monotonic() < deadline)

        while warming_up() and not stopped.is_set():
            time.sleep(_TICK_SECONDS)
        for uid in manager.holders() - pods.seen:
            manager.release(uid, deleted=True)
        reported = None
        while not stopped.is_set():
            if (counts := manager.counts()) != reported:
                try:
                    node.report(api, name, counts)
                    reported = counts
                except kube.ApiError as error:
                    log.warning("cannot report the node's status: %s", error)
                    time.sleep(_RETRY_SECONDS)
            pods.step()
        watch.stop()
