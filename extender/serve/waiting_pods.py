"""What the leading replica does for the pods that wait: it reads up on them, and makes room."""

import threading
import time
from collections.abc import Callable, MutableMapping

import cachetools

from extender.controllers import defragmenter
from extender.scheduler import cycle, pod_groups
from extender.serve import evictor, pending_metrics, related_objects
from gpuslice.api import gangs, objects
from gpuslice.k8s import kube
from gpuslice.server import loops

_TICK_SECONDS = 0.2
_LEADS_SECONDS = 2.0
_READ_AGAIN_SECONDS = 5.0
_MOST_READ = 20_000
_IDLE_FACTOR = 4  # a search that finds nothing shares the interpreter with filter, so a pause follows it


class Controller:
    def __init__(
        self,
        api: kube.Client,
        scheduler: cycle.Scheduler,
        preemptor: evictor.Preemptor,
        active: Callable[[], bool],
        moving: defragmenter.Defragmenter,
    ) -> None:
        self._defragmenter = moving
        self._api, self._scheduler, self._preemptor = api, scheduler, preemptor
        self._active = cachetools.cached(cachetools.TTLCache[object, bool](1, _LEADS_SECONDS))(active)
        self._was_active = False
        self._lock = threading.Lock()
        self._refused: dict[str, tuple[objects.Pod, bool]] = {}  # by UID, with whether filter refused it
        self._untold: set[str] = set()
        self._read: MutableMapping[str, bool] = cachetools.TTLCache(_MOST_READ, _READ_AGAIN_SECONDS)

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("making room", lambda: stopped.wait(self.step()), stopped, every=0).start()

    def put(self, pod: pending_metrics.Pod) -> None:
        refusal = (
            None if pod.spec.node_name or pod.metadata.deletion_timestamp else pending_metrics.refusal(pod)
        )
        if refusal is None:
            self.remove(pod.metadata.uid)
            return
        with self._lock:
            self._refused[pod.metadata.uid] = pod, pending_metrics.OURS in refusal
            self._untold.add(pod.metadata.uid)

    def remove(self, uid: str) -> None:
        """Call it before the scheduler hears that the pod has gone."""
        with self._lock:
            self._refused.pop(uid, None)
            self._untold.discard(uid)

    def step(self) -> float:
        """Returns the seconds until the next."""
        if not (self._refused or self._scheduler.has_waiting_pods() or self._defragmenter.is_asked):
            return _TICK_SECONDS
        active, was_active = self._active(), self._was_active
        self._was_active = active
        with self._lock:
            if was_active and not active:
                self._scheduler.stand_by()
                self._untold = set(self._refused)
            while active and self._untold:
                pod, by_filter = self._refused[self._untold.pop()]
                self._scheduler.put_unschedulable(pod, time.monotonic(), by_filter=by_filter)
        if not active:
            return _TICK_SECONDS
        self._read_related_objects()
        began = time.thread_time()
        if self._preemptor.make_room():
            return 0
        self._defragmenter.step()
        return max(_TICK_SECONDS, _IDLE_FACTOR * (time.thread_time() - began))

    def _read_related_objects(self) -> None:
        members, with_volumes = self._scheduler.unread()
        for member, details in members:
            gang = gangs.of(member.metadata)
            if gang and (details is None or gang.key not in self._read):
                self._read[gang.key] = True
                self._scheduler.put_gang_details(member, self._gang_details(member))
        for pod in with_volumes:
            if pod.metadata.uid not in self._read:
                self._read[pod.metadata.uid] = True
                if (affinities := related_objects.volume_affinities(self._api, pod)) is not None:
                    self._scheduler.put_volumes(pod.metadata.uid, affinities)

    def _gang_details(self, member: objects.Pod) -> pod_groups.Details:
        try:
            return related_objects.gang_details(self._api, member)
        except kube.ApiError as error:
            if not error.definite:
                raise
            return pod_groups.Details(problem=f"cannot be read: {error}")
