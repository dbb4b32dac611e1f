"""Sums the driver's processes by container and card."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from agent import cards, cgroups, grants, means, pods
from gpuslice import holdings, records, usages

_Owner = tuple[str, str]  # a pod's UID and a container's name
_NO_POD: _Owner = ("", "")


def tenants(node_pods: Iterable[pods.Pod], entries: Iterable[grants.Entry]) -> list[means.Tenant]:
    """By the kubelet's record of what was handed over, which no edit of a pod can change."""
    live = {pod.metadata.uid: pod for pod in node_pods if not pod.finished}
    found = []
    for entry in entries:
        if entry.rightful and (pod := live.get(entry.uid)):
            status = pod.status_of(entry.container)
            found.append(means.Tenant(pod, entry.container, status.bare_id, status.running, entry.grant))
    return found


def measure(
    processes: Mapping[str, Sequence[cards.Process]],
    place_of: Callable[[int], cgroups.Place | None],
    node_pods: Sequence[pods.Pod],
    holders: Iterable[means.Tenant],
) -> usages.Usage:
    keys = {pod.metadata.uid: pod.key for pod in node_pods}
    owners = {each.bare_id: (pod.metadata.uid, each.name) for pod in node_pods for each in pod.statuses}
    running: dict[tuple[_Owner, str], list[cards.Process]] = {}
    for uuid, on_card in processes.items():
        for process in on_card:
            if owner := _owner(place_of(process.pid), owners):
                running.setdefault((owner, uuid), []).append(process)

    def use(owner: _Owner, share: records.Share, its: Sequence[cards.Process]) -> usages.Use:
        return usages.Use(
            share.uuid,
            keys.get(owner[0], ""),
            *owner,
            share.memory_mib,
            share.core,
            sum(each.memory_mib for each in its),
            min(sum(each.core for each in its), holdings.WHOLE_CORE),
            tuple(each.pid for each in its),
        )

    granted = []
    for tenant in holders:
        owner = (tenant.grant.uid, tenant.container)
        for share in tenant.grant.shares:
            its = running.pop((owner, share.uuid), ())
            if its or (tenant.running and share.uuid in processes):
                granted.append(use(owner, share, its))
    strays = [use(owner, records.Share(uuid, 0), its) for (owner, uuid), its in running.items()]
    return usages.Usage(tuple(processes), tuple(granted), tuple(strays))


def _owner(place: cgroups.Place | None, owners: Mapping[str, _Owner]) -> _Owner | None:
    """None for a process that has ended. A container that no pod's status shows yet is of no pod."""
    if place is None:
        return None
    owner = next((owners[each] for each in place.container_ids if each in owners), _NO_POD)
    return owner if place.pod_uid in ("", owner[0]) else _NO_POD
