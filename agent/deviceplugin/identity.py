"""Who is admitted: which container an Allocate call is for, since the call does not say.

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
    after all, `grants.verify` stops its container, and the live pod gets a call of its own.
    """
    served = {(entry.uid, entry.container) for entry in entries}
    deleted = {pod.metadata.uid for pod in view.deleted}
    waiting: dict[str, Admitted] = {}
    departed: list[str] = []
    unexplained = 0  # listed pods that look like the one being admitted, if only by name

    for each, pods in zip(listed, _matches(listed, entries, view), strict=True):
        unexplained += not pods or (not each.device_ids and any(pod.gpu_containers for pod in pods))
        if not pods:
            departed.append(each.key)
        for pod in pods:
            uid = pod.metadata.uid
            container = next((name for name in pod.gpu_containers if (uid, name) not in served), None)
            if container and (uid in deleted or pod.finished or pod.metadata.deletion_timestamp):
                departed.append(each.key)
            elif container:
                waiting[uid] = Admitted(pod, container)
                unexplained += bool(each.device_ids)

    new = [each for each in waiting.values() if not _past_admission(each.pod, view)]
    if len(new) == 1:
        return new[0]._replace(doubt=unexplained > 1)
    if departed and not new:
        return Departed(tuple(departed))
    # A pod is admitted a second time only when the kubelet has lost its record of the first.
    rivals = new or list(waiting.values())
    if settled:
        rivals = [each for each in rivals if not _ahead_of_kubelet(each.pod, rivals, view)] or rivals
    if len(rivals) == 1:
        return rivals[0]._replace(doubt=True)
    return Unsure(tuple(sorted(each.pod.key for each in rivals)))


def _matches(
    listed: Sequence[pod_views.Listed], entries: Sequence[allocations.Entry], view: pod_views.View
) -> list[list[objects.Pod]]:
    """For each listed pod, the pods that it can be. A device gives its UID away."""
    owners = {device: entry.uid for entry in entries for device in entry.device_ids}
    by_key = collections.defaultdict(list)
    for pod in (*view.pods, *view.deleted):
        by_key[pod.key].append(pod)

    def can_be(each: pod_views.Listed, pod: objects.Pod) -> bool:
        if uids := {owners[device] for device in each.device_ids if device in owners}:
            return pod.metadata.uid in uids
        apps = {container.name for container in pod.spec.containers}
        return apps <= each.containers <= apps | {container.name for container in pod.spec.init_containers}

    return [[pod for pod in by_key[each.key] if can_be(each, pod)] for each in listed]


def _past_admission(pod: objects.Pod, view: pod_views.View) -> bool:
    return pod.status.phase == "Running" or pod.metadata.uid in view.past_admission


def _ahead_of_kubelet(pod: objects.Pod, rivals: Sequence[Admitted], view: pod_views.View) -> bool:
    """Whether the listed name is still that of the pod's deleted namesake.

    The kubelet takes changes in order. While a rival that came before the deletion is waiting, it has
    not got as far as the deletion, and it will not until this call is answered.
    """

    def moment(each: objects.Pod) -> float:
        return view.changed_at.get(each.metadata.uid, math.inf)

    return any(
        moment(rival.pod) <= moment(namesake)
        for namesake in view.deleted
        if namesake.key == pod.key
        for rival in rivals
        if rival.pod is not pod
    )
