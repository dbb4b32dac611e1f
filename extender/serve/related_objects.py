"""Reads what other objects say about a waiting pod: its gang, its volumes and its victims' budgets."""

import urllib.parse
from typing import Any

from extender.preemption import disruption_budgets
from extender.scheduler import pod_groups
from gpuslice.api import gangs, node_selection, objects
from gpuslice.k8s import informer, kube
from gpuslice.text import spelling

_JOB_UID = "batch.kubernetes.io/controller-uid"


def budgets(api: kube.Client) -> list[disruption_budgets.Budget]:
    return list(informer.list_all(api, "/apis/policy/v1/poddisruptionbudgets", disruption_budgets.Budget))


def gang_details(api: kube.Client, member: objects.Pod) -> pod_groups.Details:
    metadata, gang = member.metadata, gangs.of(member.metadata)
    details = (
        _from_source(api, metadata.namespace, gang.source) if gang and gang.source else pod_groups.Details()
    )
    if job := metadata.labels.get(_JOB_UID):
        query = {"labelSelector": f"{_JOB_UID}={job}", "fieldSelector": "status.phase=Succeeded"}
        ended = informer.list_all(api, kube.namespaced(metadata.namespace, "pods"), objects.Object, query)
        details = details._replace(succeeded=sum(1 for _ in ended))
    return details


def volume_affinities(api: kube.Client, pod: objects.Pod) -> list[node_selection.Selector] | None:
    """None while a claim has no volume."""
    found = []
    for claim in filter(None, (volume.persistent_volume_claim for volume in pod.spec.volumes)):
        path = kube.namespaced(pod.metadata.namespace, f"persistentvolumeclaims/{_quoted(claim.claim_name)}")
        if not (name := (_spec(api, path) or {}).get("volumeName")):
            return None
        if (volume := _spec(api, f"/api/v1/persistentvolumes/{_quoted(name)}")) is None:
            return None
        found.append(volume.get("nodeAffinity", {}).get("required", {}))
    return found


def _from_source(api: kube.Client, namespace: str, source: gangs.Reference) -> pod_groups.Details:
    root = f"/apis/{source.api_version}"
    spec = _spec(api, f"{root}/namespaces/{_quoted(namespace)}/{source.resource}/{_quoted(source.name)}")
    if source.resource != "podgroups":
        return pod_groups.Details(leader_first=(spec or {}).get("startupPolicy") == "LeaderReady")
    if spec is not None:
        size = spec.get("minMember")
        return pod_groups.Details(max(size, 1) if isinstance(size, int) else 1)
    served = api.find(root, dict[str, Any]) or {}
    if not any(kind["name"] == source.resource for kind in served.get("resources", ())):
        return pod_groups.Details(size=1)  # no PodGroup can come, so the label means nothing in this cluster
    return pod_groups.Details(problem=f"waits for its PodGroup {spelling.quote(source.name)} to be created")


def _spec(api: kube.Client, path: str) -> dict[str, Any] | None:
    found = api.find(path, dict[str, Any])
    return None if found is None else found.get("spec") or {}


def _quoted(name: str) -> str:
    return urllib.parse.quote(name, safe="")
