"""Sums the driver's processes by container and card."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from agent.attach import attach_pods
from agent.cgroup import cgroup_paths
from agent.model import allocations, cards, limiters
from agent.node import pod_cache
from gpuslice.api import attachments, names, pod_allocations, records, usage_reports

_Owner = tuple[str, str]  # a pod's UID and a container's name
_NO_POD: _Owner = ("", "")


def tenants(
    node_pods: Sequence[pod_cache.Pod], entries: Iterable[allocations.Entry]
) -> list[limiters.Tenant]:
    """By the kubelet's record of what was handed over or, where it has lost that, by the placement."""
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
            grant = grant or (_placed(pod, name) if status.running else None)
            if grant and (more := attached.get(uid, {}).get(name)):
                grant = msgspec.structs.replace(grant, shares=attachments.summed([*grant.shares, *more]))
            if grant:
                found.append(limiters.Tenant(pod, name, status.bare_id, status.running, grant))
    return found


def _attached(node_pods: Sequence[pod_cache.Pod]) -> dict[str, dict[str, list[records.Share]]]:
    """By the target's UID and container."""
    found: dict[str, dict[str, list[records.Share]]] = {}
    for holder in attach_pods.among(node_pods):
        if holder.pod.in_use:
            target = holder.attachment
            found.setdefault(target.uid, {}).setdefault(target.container, []).extend(holder.shares)
    return found


def _placed(pod: pod_cache.Pod, container: str) -> allocations.Grant | None:
    try:
        shares = pod_allocations.placement_of(pod).containers[container]
    except records.RecordError:
        return None
    return allocations.Grant(uid=pod.metadata.uid, container=container, shares=shares)


def measure(
    processes: Mapping[str, Sequence[cards.Process]],
    place_of: Callable[[int], cgroup_paths.Place | None],
    node_pods: Sequence[pod_cache.Pod],
    holders: Iterable[limiters.Tenant],
) -> usage_reports.Usage:
    keys = {pod.metadata.uid: pod.key for pod in node_pods}
    owners = {each.bare_id: (pod.metadata.uid, each.name) for pod in node_pods for each in pod.statuses}
    running: dict[tuple[_Owner, str], list[cards.Process]] = {}
    for uuid, on_card in processes.items():
        for process in on_card:
            if owner := _owner(place_of(process.pid), owners):
                running.setdefault((owner, uuid), []).append(process)

    def use(owner: _Owner, share: records.Share, its: Sequence[cards.Process]) -> usage_reports.Use:
        return usage_reports.Use(
            share.uuid,
            keys.get(owner[0], ""),
            *owner,
            share.memory_mib,
            share.core,
            sum(each.memory_mib for each in its),
            min(sum(each.core for each in its), pod_allocations.WHOLE_CORE),
            tuple(each.pid for each in its),
        )

    granted = []
    unknown = {(pod.metadata.uid, name) for pod in node_pods for name in pod.gpu_containers}
    for tenant in holders:
        owner = (tenant.grant.uid, tenant.container)
        unknown.discard(owner)
        for share in tenant.grant.shares:
            its = running.pop((owner, share.uuid), ())
            if its or (tenant.running and share.uuid in processes):
                granted.append(use(owner, share, its))
    strays = [
        use(owner, records.Share(uuid, 0), its)
        for (owner, uuid), its in running.items()
        if owner not in unknown
    ]
    return usage_reports.Usage(tuple(processes), tuple(granted), tuple(strays))


def _owner(place: cgroup_paths.Place | None, owners: Mapping[str, _Owner]) -> _Owner | None:
    """None for a process that has ended. A container that no pod's status shows yet is of no pod."""
    if place is None:
        return None
    owner = next((owners[each] for each in place.container_ids if each in owners), _NO_POD)
    return owner if place.pod_uid in ("", owner[0]) else _NO_POD
