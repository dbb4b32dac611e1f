"""Adds up the usage of the GPU processes for each container and card."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from agent.attach import attach_pods
from agent.cgroup import cgroup_paths
from agent.model import allocations, cards, limiters
from agent.node import pod_cache
from gpuslice.api import attachments, names, pod_allocations, records, usage_reports

_Owner = tuple[str, str]  # a pod's UID and a container's name
_NO_POD: _Owner = ("", "")


def gpu_containers(
    node_pods: Sequence[pod_cache.Pod], entries: Iterable[allocations.Entry]
) -> list[limiters.GpuContainer]:
    """The containers with a share, by the kubelet's record or, where it has lost that, by the placement."""
    recorded = {(entry.uid, entry.container): entry.grant for entry in entries if entry.rightful}
    found = []
    attached = _attached(node_pods)
    for pod in node_pods:
        if pod.finished or names.HOLDER in pod.metadata.labels:
            continue
        uid, own = pod.metadata.uid, pod.gpu_containers
        for name in dict.fromkeys([*own, *attached.get(uid, ())]):
            status = pod.status_of(name)
            grant = recorded.get((uid, name)) if name in own else allocations.Grant(uid=uid, container=name)
            grant = grant and allocations.resized(grant, pod)
            if not grant and status.running and (shares := attach_pods.own_shares(pod, [name])):
                grant = allocations.Grant(uid=uid, container=name, shares=shares)
            if grant and (more := attached.get(uid, {}).get(name)):
                grant = msgspec.structs.replace(grant, shares=attachments.summed([*grant.shares, *more]))
            if grant:
                found.append(limiters.GpuContainer(pod, name, status.bare_id, status.running, grant))
    return found


def _attached(node_pods: Sequence[pod_cache.Pod]) -> dict[str, dict[str, list[records.Share]]]:
    """By the target's UID and container."""
    found: dict[str, dict[str, list[records.Share]]] = {}
    for attach_pod in attach_pods.among(node_pods):
        if attach_pod.pod.in_use:
            target = attach_pod.attachment
            found.setdefault(target.uid, {}).setdefault(target.container, []).extend(attach_pod.shares)
    return found


def measure(
    processes: Mapping[str, Sequence[cards.Process]],
    place_of: Callable[[int], cgroup_paths.Place | None],
    node_pods: Sequence[pod_cache.Pod],
    holders: Iterable[limiters.GpuContainer],
) -> usage_reports.Usage:
    keys = {pod.metadata.uid: pod.key for pod in node_pods}
    owners = {status.bare_id: (pod.metadata.uid, status.name) for pod in node_pods for status in pod.statuses}
    running: dict[tuple[_Owner, str], list[cards.Process]] = {}
    for uuid, on_card in processes.items():
        for process in on_card:
            if owner := _owner(place_of(process.pid), owners):
                running.setdefault((owner, uuid), []).append(process)

    def use(owner: _Owner, share: records.Share, listed: Sequence[cards.Process]) -> usage_reports.Use:
        return usage_reports.Use(
            share.uuid,
            keys.get(owner[0], ""),
            *owner,
            share.memory_mib,
            share.core,
            sum(process.memory_mib for process in listed),
            min(sum(process.core for process in listed), pod_allocations.WHOLE_CORE),
            tuple(process.pid for process in listed),
            not any(isinstance(process, cards.Unsampled) for process in listed),
        )

    granted = []
    unknown = {(pod.metadata.uid, name) for pod in node_pods for name in pod.gpu_containers}
    for container in holders:
        owner = (container.grant.uid, container.container)
        unknown.discard(owner)
        for share in container.grant.shares:
            listed = running.pop((owner, share.uuid), ())
            if listed or (container.running and share.uuid in processes):
                granted.append(use(owner, share, listed))
    strays = [
        use(owner, records.Share(uuid, 0), listed)
        for (owner, uuid), listed in running.items()
        if owner not in unknown
    ]
    return usage_reports.Usage(tuple(processes), tuple(granted), tuple(strays))


def _owner(place: cgroup_paths.Place | None, owners: Mapping[str, _Owner]) -> _Owner | None:
    """None for a process that has ended. A container that no pod's status shows yet belongs to no pod."""
    if place is None:
        return None
    owner = next((owners[found] for found in place.container_ids if found in owners), _NO_POD)
    return owner if place.pod_uid in ("", owner[0]) else _NO_POD
