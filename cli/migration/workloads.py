"""Finds the workloads that are written for another tool, and how gpuslice would read each."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gpuslice import errors
from gpuslice.api import names
from policies.api import policy_set
from webhook import public as webhook

# A Job's and a ReplicaSet's pods are covered by their owner.
PATHS = {
    "Deployment": "/apis/apps/v1/deployments",
    "StatefulSet": "/apis/apps/v1/statefulsets",
    "DaemonSet": "/apis/apps/v1/daemonsets",
    "CronJob": "/apis/batch/v1/cronjobs",
    "Job": "/apis/batch/v1/jobs",
    "Pod": "/api/v1/pods",
}
_COVERED_BY_OWNER = {*PATHS, "ReplicaSet"}


class Workload(NamedTuple):
    kind: str
    namespace: str
    name: str
    requests: list[str]  # the other tool's names in it
    refused: str
    differences: list[str]


def find(items: Iterable[Mapping[str, Any]], policies: policy_set.PolicySet) -> Iterator[Workload]:
    """Also those that ask for no GPU and name cards in NVIDIA's variable, since those would be hidden."""
    for item in items:
        owners = {owner["kind"] for owner in item["metadata"].get("ownerReferences", ())}
        if owners & _COVERED_BY_OWNER or _has_ended(item.get("status", {})):
            continue
        found = webhook.manifests.of_object(dict(item))
        requests = webhook.request_to_other_tool(found.pod, policies)
        if not (
            requests
            or any(member.container.variables(names.VISIBLE_DEVICES) for member in found.pod.members())
        ):
            continue
        try:
            decision = webhook.manifests.decide(found, policies)
        except errors.UserError as error:
            yield Workload(found.kind, found.namespace, found.name, requests, str(error), [])
            continue
        left = (demand.served_elsewhere for demand in decision.demands if demand.served_elsewhere)
        differences = [
            *decision.warnings,
            *(f"gpuslice does not serve {name}; request a share" for name in left),
        ]
        if requests or (differences and not decision.intent):
            yield Workload(found.kind, found.namespace, found.name, requests, "", differences)


def _has_ended(status: Mapping[str, Any]) -> bool:
    return status.get("phase") in ("Succeeded", "Failed") or "completionTime" in status
