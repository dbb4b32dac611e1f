"""Finds the GPU workloads whose pods a ResourceQuota refuses.

Only a FailedCreate Event tells of them. It outlives the trouble by an hour, so each workload is read too.
"""

import re
import threading
import time
from collections.abc import Callable

import msgspec

from cli.cluster import list_watch, model
from gpuslice.api import objects
from gpuslice.k8s import kube

_QUOTA = re.compile(r"(exceeded|failed) quota: .*", re.DOTALL)
_KINDS = {
    ("apps/v1", "ReplicaSet"),
    ("apps/v1", "StatefulSet"),
    ("apps/v1", "DaemonSet"),
    ("batch/v1", "Job"),
}
_RETRIED_SECONDS = 1200  # controllers back off for at most 1000 s
_NOT_FOUND = 404


class _Reference(objects.Fields):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""


class _Event(objects.Object):
    involved_object: _Reference = msgspec.field(default_factory=_Reference)
    message: str = ""
    last_timestamp: str | None = None

    @property
    def last_seen(self) -> str:
        return self.last_timestamp or self.metadata.creation_timestamp or ""


class _Spec(objects.Fields):
    template: objects.Pod = msgspec.field(default_factory=objects.Pod)
    replicas: int = 0
    pod_management_policy: str = ""
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False


class _Status(objects.Fields):
    replicas: int = 0
    ready_replicas: int = 0
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    active: int = 0
    succeeded: int = 0
    conditions: tuple[objects.Condition, ...] = ()


class _Workload(objects.Object):
    kind: str = ""
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def lacking(self) -> int:
        """How many pods its controller is trying to create."""
        spec, status = self.spec, self.status
        if self.kind == "DaemonSet":
            return status.desired_number_scheduled - status.current_number_scheduled
        if spec.pod_management_policy == "OrderedReady" and status.ready_replicas < status.replicas:
            return 0  # a StatefulSet that waits for its last pod
        if self.kind != "Job":
            return spec.replicas - status.replicas
        ended = any(
            each.type in ("Complete", "Failed") and each.status == "True" for each in status.conditions
        )
        if ended or spec.suspend:
            return 0
        if spec.completions is None:
            return 0 if status.succeeded else spec.parallelism - status.active
        return min(spec.parallelism, spec.completions - status.succeeded) - status.active

    @property
    def wants_gpu(self) -> bool:
        """Roughly, as the webhook has not read it: each dialect is an extended resource or an annotation."""
        pod = self.spec.template
        limits = (name for container in pod.spec.all_containers for name in container.resources.limits)
        return any("/" in name for name in limits) or any("gpu" in key for key in pod.metadata.annotations)


class Finder:
    """`found` is current while `follow` and `events.follow` run."""

    def __init__(
        self, api: kube.Client, own_namespace: str, changed: Callable[[], None], seconds: float
    ) -> None:
        self.found: list[model.Blocked] = []
        self._api, self._changed, self._seconds = api, changed, seconds
        self._over: set[tuple[str, str]] = set()  # Events, by UID and version, that need no second look
        self._stopped = threading.Event()
        effect = "Workloads that a ResourceQuota blocks are not shown"
        everywhere = list_watch.lacking(
            f"{effect} outside namespace {own_namespace}", "events in all namespaces"
        )
        at_home = list_watch.lacking(f"{effect} in namespace {own_namespace}", "events there")
        self.events = list_watch.Source(
            api,
            "blocked workloads",
            _Event,
            [
                list_watch.Route("/api/v1/events", everywhere),
                list_watch.Route(kube.namespaced(own_namespace, "events"), at_home),
            ],
            {"fieldSelector": "reason=FailedCreate"},
            changed,
            lambda event: bool(_QUOTA.search(event.message)),
        )

    def follow(self) -> None:
        while not self._stopped.wait(self._seconds):
            try:
                found = self._look()
            except kube.ApiError:
                continue  # the view says that the API server is away
            if found != self.found:
                self.found = found
                self._changed()

    def stop(self) -> None:
        self._stopped.set()
        self.events.stop()

    def _look(self) -> list[model.Blocked]:
        events = sorted(self.events.items, key=lambda event: event.last_seen)
        latest = {event.involved_object.uid: event for event in events}
        found, over = [], set()
        for event in latest.values():
            key = (event.metadata.uid, event.metadata.resource_version)
            if key not in self._over and (blocked := self._still_blocked(event)):
                found.append(blocked)
            else:
                over.add(key)
        self._over = over
        return sorted(found, key=lambda each: (each.namespace, each.name))

    def _still_blocked(self, event: _Event) -> model.Blocked | None:
        about, namespace = event.involved_object, event.metadata.namespace
        reason = said[0] if (said := _QUOTA.search(event.message)) else ""
        blocked = model.Blocked(
            namespace=namespace, kind=about.kind, name=about.name, reason=reason, refused=event.last_seen
        )
        try:
            workload = self._read(namespace, about)
        except kube.ApiError as error:
            if error.status == _NOT_FOUND:
                return None
            raise
        if workload is None:
            recent = time.time() - objects.seconds(event.last_seen) < _RETRIED_SECONDS
            return blocked if recent and "/" in reason else None  # only extended resources have a slash
        if workload.metadata.uid != about.uid or workload.lacking <= 0 or not workload.wants_gpu:
            return None
        if (owner := workload.metadata.controller) and owner.kind == "Deployment":
            blocked.kind, blocked.name = owner.kind, owner.name
        blocked.lacking = workload.lacking
        return blocked

    def _read(self, namespace: str, about: _Reference) -> _Workload | None:
        """None for a kind or a name that is unknown here, or without the right."""
        if (about.api_version, about.kind) in _KINDS and re.fullmatch(r"[a-z0-9][a-z0-9.-]*", about.name):
            path = f"/apis/{about.api_version}/namespaces/{namespace}/{about.kind.lower()}s/{about.name}"
            with kube.ignoring(list_watch.FORBIDDEN):
                return self._api.read(path, _Workload)
        return None
