"""The pods of our scheduler that have no node yet, with how long they have waited and why."""

import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from gpuslice.api import names, objects, reasons

QUEUED, GATED, KUBE_SCHEDULER = "queued", "gated", "kube_scheduler"
OURS = "gpuslice:"  # in kube-scheduler's message, where filter has refused a node


class _Status(objects.PodStatus):
    conditions: msgspec.Raw = msgspec.Raw(b"null")  # read only for the few pods without a node


class Pod(objects.Pod):
    status: _Status = msgspec.field(default_factory=_Status)


class _Entry(NamedTuple):
    created: float
    state: str


class Pods:
    """Thread-safe. Times are in seconds since 1970."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._binding: set[str] = set()

    def __contains__(self, uid: str) -> bool:
        return uid in self._entries

    def put(self, pod: Pod, now: float) -> float | None:
        """For a pod that this replica has just bound, the seconds since it was created."""
        if pod.spec.scheduler_name not in names.SCHEDULERS:
            return None
        uid = pod.metadata.uid
        with self._lock:
            before = self._entries.pop(uid, None)
            if not pod.spec.node_name:
                if not pod.metadata.deletion_timestamp:
                    self._entries[uid] = _Entry(before.created if before else _created(pod, now), _state(pod))
            elif uid in self._binding:
                self._binding.remove(uid)
                return max(now - (before.created if before else _created(pod, now)), 0)
        return None

    def remove(self, uid: str) -> None:
        with self._lock:
            self._entries.pop(uid, None)
            self._binding.discard(uid)

    def begin_bind(self, uid: str) -> None:
        with self._lock:
            self._binding.add(uid)

    def fail_bind(self, uid: str) -> None:
        with self._lock:
            self._binding.discard(uid)

    def waiting(self, refused: Mapping[str, str], *, any_cards: bool) -> Iterator[tuple[str, float]]:
        """Each pod's reason and time of creation. `refused` has filter's reasons by UID."""
        with self._lock:
            entries = self._entries.copy()
        for uid, (created, state) in entries.items():
            reason = refused.get(uid, QUEUED) if state == QUEUED else state
            if reason == reasons.Reason.NO_AGENT.code and any_cards:
                reason = KUBE_SCHEDULER  # it offered only the nodes without cards
            yield reason, created


def _created(pod: Pod, now: float) -> float:
    """The timestamp is cut to whole seconds. The moment that the watch brought the pod gives the rest."""
    if not pod.metadata.creation_timestamp:
        return now
    return min(now, objects.seconds(pod.metadata.creation_timestamp) + 1)


def _state(pod: Pod) -> str:
    """What kube-scheduler last said outranks filter's reason, which stays when it is no longer asked."""
    condition = _scheduled(pod)
    if condition.reason == "SchedulingGated":
        return GATED
    return KUBE_SCHEDULER if condition.reason == "Unschedulable" and OURS not in condition.message else QUEUED


def refusal(pod: Pod) -> str | None:
    """The message of our kube-scheduler, if it has found no node."""
    if pod.spec.scheduler_name not in names.SCHEDULERS:
        return None
    return condition.message if (condition := _scheduled(pod)).reason == "Unschedulable" else None


def _scheduled(pod: Pod) -> objects.Condition:
    conditions = msgspec.json.decode(pod.status.conditions, type=list[objects.Condition] | None) or ()
    return next(
        (condition for condition in conditions if condition.type == "PodScheduled"), objects.Condition()
    )
