"""Finds out which container an Allocate call is for, since the call does not say.

The kubelet admits one pod at a time, lists that pod already, and serves its containers in the order
of the spec. So it is the first unserved GPU container of the one listed pod that still waits for one.
The list has no UIDs and, before Kubernetes 1.34, keeps finished and rejected pods.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from agent.model import allocations, pod_views
from gpuslice.api import objects


class Admitted(NamedTuple):
    """With `doubt`, a pod that the view has missed could be the one, so only a current view proves it."""

    pod: objects.Pod
    container: str
    doubt: bool = False


class Departed(NamedTuple):
    """No pod that could still run is waiting, so the call is for one of these, which never will."""

    keys: tuple[str, ...]


class Unsure(NamedTuple):
    """No pod waits, or several do."""

    keys: tuple[str, ...]


def identify(
    listed: Sequence[pod_views.Listed],
    entries: Sequence[allocations.Entry],
    view: pod_views.View,
    *,
    settled: bool = False,
) -> Admitted | Departed | Unsure:
    """`settled` says that the kubelet's rejections have had time to reach the API server.

    A live pod wins over a departed one, even of the same name. If the call was for the departed pod
    after all, `allocations.verify` stops its container, and the live pod gets a call of its own.
    """
    served = {(entry.uid, entry.container) for entry in entries}
    deleted = {pod.metadata.uid for pod in view.deleted}
    waiting: dict[str, Admitted] = {}
    departed: list[str] = []
    unexplained = 0  # listed pods that look like the one being admitted, if only by name

    for listed_pod, pods in zip(listed, _matches(listed, entries, view), strict=True):
        unexplained += not pods or (not listed_pod.device_ids and any(pod.slot_containers for pod in pods))
        if not pods:
            departed.append(listed_pod.key)
        for pod in pods:
            uid = pod.metadata.uid
            container = next((name for name in pod.slot_containers if (uid, name) not in served), None)
            if container and (uid in deleted or pod.finished or pod.metadata.deletion_timestamp):
                departed.append(listed_pod.key)
            elif container:
                waiting[uid] = Admitted(pod, container)
                unexplained += bool(listed_pod.device_ids)

    new = [found for found in waiting.values() if not _past_admission(found.pod, view)]
    if len(new) == 1:
        return new[0]._replace(doubt=unexplained > 1)
    if departed and not new:
        return Departed(tuple(departed))
    # A pod is admitted a second time only when the kubelet has lost its record of the first.
    candidates = new or list(waiting.values())
    if settled:
        candidates = [
            found for found in candidates if not _ahead_of_kubelet(found.pod, candidates, view)
        ] or candidates
    if len(candidates) == 1:
        return candidates[0]._replace(doubt=True)
    return Unsure(tuple(sorted(found.pod.key for found in candidates)))


def _matches(
    listed: Sequence[pod_views.Listed], entries: Sequence[allocations.Entry], view: pod_views.View
) -> list[list[objects.Pod]]:
    """For each listed pod, the pods that it can be. A device gives its UID away."""
    owners = {device: entry.uid for entry in entries for device in entry.device_ids}
    by_key = collections.defaultdict(list)
    for pod in (*view.pods, *view.deleted):
        by_key[pod.key].append(pod)

    def can_be(listed_pod: pod_views.Listed, pod: objects.Pod) -> bool:
        if uids := {owners[device] for device in listed_pod.device_ids if device in owners}:
            return pod.metadata.uid in uids
        apps = {container.name for container in pod.spec.containers}
        return (
            apps <= listed_pod.containers <= apps | {container.name for container in pod.spec.init_containers}
        )

    return [[pod for pod in by_key[listed_pod.key] if can_be(listed_pod, pod)] for listed_pod in listed]


def _past_admission(pod: objects.Pod, view: pod_views.View) -> bool:
    return pod.status.phase == "Running" or pod.metadata.uid in view.past_admission


def _ahead_of_kubelet(pod: objects.Pod, candidates: Sequence[Admitted], view: pod_views.View) -> bool:
    """Whether the listed name is still that of a deleted pod of the same name.

    The kubelet takes changes in order. While a candidate that came before the deletion is waiting, it has
    not got as far as the deletion, and it will not until this call is answered.
    """

    def moment(other: objects.Pod) -> float:
        return view.changed_at.get(other.metadata.uid, math.inf)

    return any(
        moment(candidate.pod) <= moment(deleted)
        for deleted in view.deleted
        if deleted.key == pod.key
        for candidate in candidates
        if candidate.pod is not pod
    )
