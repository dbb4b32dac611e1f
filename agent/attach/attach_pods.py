"""Finds a node's attach pods. Each reserves a share that is added to a container of its target pod."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agent.model import allocations
from agent.node import pod_cache
from gpuslice.api import attachments, names, records

_PREPARED = (names.VISIBLE_DEVICES, names.DRIVER_ONLY)


class AttachPod(NamedTuple):
    pod: pod_cache.Pod
    attachment: records.Attachment
    shares: tuple[records.Share, ...]
    target: pod_cache.Pod | None  # None if it is gone or has finished
    state: records.Attached

    @property
    def ended(self) -> bool:
        return bool(self.pod.finished or self.pod.metadata.deletion_timestamp or not self.target)

    @property
    def container_id(self) -> str:
        """A pod that is deleted by force runs on for a moment, so the last known one counts too."""
        current = self.target.status_of(self.attachment.container).bare_id if self.target else ""
        return current or self.state.container_id

    @property
    def forced(self) -> bool:
        return self.pod.metadata.annotations.get(names.DETACH, "").startswith("force ")

    @property
    def request(self) -> str:
        """A request to detach that has no answer yet."""
        asked = self.pod.metadata.annotations.get(names.DETACH, "")
        return "" if asked == self.state.answers else asked


def among(node_pods: Sequence[pod_cache.Pod]) -> list[AttachPod]:
    if not any(names.HOLDER in pod.metadata.labels for pod in node_pods):
        return []
    live = {pod.metadata.uid: pod for pod in node_pods if not pod.finished}
    found = []
    for pod in node_pods:
        if attachment := attachments.of(pod):
            target = live.get(attachment.uid)
            if target and target.metadata.namespace != pod.metadata.namespace:
                target = None
            shares = own_shares(pod, pod.gpu_containers)
            found.append(AttachPod(pod, attachment, shares, target, attachments.state_of(pod)))
    return found


def own_shares(pod: pod_cache.Pod, containers: Iterable[str]) -> tuple[records.Share, ...]:
    placed = found.containers if (found := allocations.placement(pod)) else {}
    return tuple(share for name in containers for share in placed.get(name, ()))


def attachable(pod: pod_cache.Pod) -> list[str]:
    """The running containers that may have been given a card. The webhook has prepared them for that."""
    if pod.finished or not attachments.is_attachable(pod.metadata.annotations, pod.metadata.labels):
        return []
    return [
        container.name
        for container in (*pod.spec.init_containers, *pod.spec.containers)
        if pod.status_of(container.name).running
        and (container.has_share or any((env.name, env.value) == _PREPARED for env in container.env))
    ]
