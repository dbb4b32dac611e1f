"""Caches the pods of this node from a watch, and reads them from the API server when that may be behind."""

import itertools
import threading
from collections.abc import Sequence

import msgspec

from agent.model import pod_views
from gpuslice.api import objects
from gpuslice.k8s import informer, kube

_PATH = "/api/v1/pods"
_MIRROR = "kubernetes.io/config.mirror"  # the kubelet's own UID for a static pod
_REMEMBERED = 512  # deleted pods; forgetting one that the kubelet still lists costs only a list from the API


class _Variable(objects.Fields, gc=False):
    name: str = ""
    value: str = ""


class _Anything(objects.Fields, gc=False):
    pass


class _Mount(objects.Fields, gc=False):
    mount_path: str = ""


class Container(objects.Container):
    volume_mounts: tuple[_Mount, ...] = ()
    env: tuple[_Variable, ...] = ()
    env_from: tuple[_Anything, ...] = ()


class _Spec(objects.PodSpec):
    containers: list[Container] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    init_containers: list[Container] = msgspec.field(default_factory=list)  # type: ignore[assignment]


class ContainerStatus(objects.Fields):
    name: str = ""
    container_id: str = msgspec.field(default="", name="containerID")
    state: dict[str, _Anything] = msgspec.field(default_factory=dict)

    @property
    def bare_id(self) -> str:
        return self.container_id.rpartition("/")[2]

    @property
    def running(self) -> bool:
        return "running" in self.state


class _Status(objects.PodStatus):
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    ephemeral_container_statuses: tuple[ContainerStatus, ...] = ()
    reason: str = ""
    start_time: str | None = None  # set by the kubelet once it has admitted the pod


class Pod(objects.Pod):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def statuses(self) -> tuple[ContainerStatus, ...]:
        status = self.status
        return (
            status.init_container_statuses + status.container_statuses + status.ephemeral_container_statuses
        )

    def status_of(self, container: str) -> ContainerStatus:
        return next(
            (status for status in self.statuses if status.name == container), ContainerStatus(container)
        )


class NodePods:
    def __init__(self, api: kube.Client, node: str) -> None:
        self._api = api
        self._query = {"fieldSelector": f"spec.nodeName={node}"}
        self._changed = threading.Condition()
        self._clock = itertools.count()
        self._live: dict[str, Pod] = {}
        self._deleted: dict[str, Pod] = {}
        self._changed_at: dict[str, int] = {}
        self._listed = False
        self.version = 0  # goes up with each change
        self.watch = informer.Watch(api, _PATH, Pod, self, self._query)

    def put(self, pod: Pod, /) -> None:
        with self._changed:
            self._changed_at.setdefault(pod.metadata.uid, next(self._clock))
            self._live[pod.metadata.uid] = pod
            self.version += 1
            self._changed.notify_all()

    def remove(self, item: objects.Object, /) -> None:
        uid = item.metadata.uid
        with self._changed:
            if pod := self._live.pop(uid, None):
                self._deleted[uid] = pod
                self._changed_at[uid] = next(self._clock)
            if len(self._deleted) > _REMEMBERED:
                oldest = next(iter(self._deleted))
                del self._deleted[oldest], self._changed_at[oldest]
            self.version += 1
            self._changed.notify_all()

    def wait(self, version: int, seconds: float) -> bool:
        """Whether there was a change since that version, within that time."""
        with self._changed:
            return self._changed.wait_for(lambda: self.version != version, seconds)

    def live(self) -> list[Pod]:
        with self._changed:
            return list(self._live.values())

    def is_deleted(self, uid: str) -> bool:
        return uid in self._deleted

    def named(self, key: str) -> Pod | None:
        return next((pod for pod in self.live() if pod.key == key), None)

    @property
    def listed(self) -> bool:
        """Whether the node's pods have been listed once."""
        self._listed = self._listed or self.watch.synced.is_set()
        return self._listed

    def unfinished(self) -> set[str] | None:
        """The UIDs of the pods that may run, or None until the node's pods have been listed."""
        if not self.listed:
            return None
        running = [pod.metadata for pod in self.live() if not pod.finished]
        return {meta.uid for meta in running} | {meta.annotations.get(_MIRROR, meta.uid) for meta in running}

    def starting(self) -> list[str]:
        """The pods with a GPU container that has yet to be created, for which the kubelet calls the agent."""
        return [
            pod.key
            for pod in self.live()
            if not (pod.finished or pod.metadata.deletion_timestamp or pod.in_use)
            and not all(pod.status_of(name).container_id for name in pod.gpu_containers)
        ]

    def watched(self, expected_keys: set[str], seconds: float) -> pod_views.View:
        """Gives the watch a moment to bring the expected pods: the kubelet often hears of them first."""

        def complete() -> bool:
            return expected_keys <= {pod.key for pod in (*self._live.values(), *self._deleted.values())}

        with self._changed:
            self._changed.wait_for(complete, seconds)
            return _view([*self._live.values()], [*self._deleted.values()], dict(self._changed_at))

    def current(self) -> pod_views.View:
        """Asks the API. The answer is not merged into the cache, where older events would undo it."""
        with self._changed:
            known = self._live | self._deleted
            changed_at, watched_live = dict(self._changed_at), set(self._live)
        pods = list(informer.list_all(self._api, _PATH, Pod, self._query))
        live = {pod.metadata.uid for pod in pods}
        for uid in watched_live - live:
            del changed_at[uid]  # it went later than anything that the watch has seen
        return _view(pods, [pod for uid, pod in known.items() if uid not in live], changed_at)

    def confirms(self, pod: objects.Pod) -> bool:
        """Whether the API has this very version of the pod."""
        try:
            latest = self._api.read(kube.pod_path(pod.metadata), objects.Object).metadata
        except kube.ApiError:
            return False
        return (latest.uid, latest.resource_version) == (pod.metadata.uid, pod.metadata.resource_version)


def _view(pods: Sequence[Pod], deleted: Sequence[Pod], changed_at: dict[str, int]) -> pod_views.View:
    started = frozenset(pod.metadata.uid for pod in pods if pod.status.start_time)
    return pod_views.View(pods, deleted, started, changed_at)
