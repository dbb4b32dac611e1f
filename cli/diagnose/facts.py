"""What `why` reads of the cluster."""

import dataclasses
import datetime
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import msgspec

from cli.cluster import fields, status_text
from extender import public as extender
from gpuslice.api import attachments, gangs, names, objects
from gpuslice.k8s import informer, kube
from policies.api import policy_set
from policies.cache import snapshot

T = TypeVar("T")


Pod = objects.Pod
Spec = objects.PodSpec
HolderSpec = objects.PodSpec
Toleration = objects.Toleration
Node = objects.Node
NodeSpec = objects.NodeSpec
Taint = objects.Taint


class HolderStatus(fields.PodStatus):
    start_time: datetime.datetime | None = None
    message: str = ""


class Holder(objects.Pod):
    status: HolderStatus = msgspec.field(default_factory=HolderStatus)


@dataclasses.dataclass
class Facts:
    """What could not be read is None, and `missing` says why."""

    pod: Pod
    status: dict[str, Any]
    nodes: Sequence[Node] | None = None
    pods: Sequence[Pod] | None = None
    policies: policy_set.PolicySet | None = None
    missing: list[str] = dataclasses.field(default_factory=list)
    holders: Sequence[Holder] | None = None  # the pod's own
    budgets: Sequence[extender.Budget] | None = None
    gang: extender.GangDetails | None = None


def gather(api: kube.Client, namespace: str, name: str, gpuslice_namespace: str) -> Facts:
    raw = api.get(kube.pod_path(objects.Metadata(name, namespace)))
    found = Facts(msgspec.convert(raw, Pod), raw.get("status", {}))
    pod = found.pod

    def allowed(right: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except kube.ApiError as error:
            if error.status != 403:
                raise
            found.missing.append(right)
            return None

    def policies() -> policy_set.PolicySet:
        current = snapshot.read(api, gpuslice_namespace)
        current.placement_for(namespace, attachments.policy_labels(pod))  # may need the namespace's labels
        return current

    def nodes() -> list[Node]:
        query = {"fieldSelector": f"metadata.name={pod.spec.node_name}"} if pod.spec.node_name else {}
        return list(informer.list_all(api, "/api/v1/nodes", Node, query))

    def pods() -> list[Pod]:
        if pod.spec.node_name:
            return []
        unfinished = list(informer.list_all(api, "/api/v1/pods", Pod, objects.UNFINISHED))
        # An attach pod that has ended keeps its share while the card is open.
        attach_pods = informer.list_all(api, "/api/v1/pods", Pod, attachments.HOLDERS)
        listed = [*unfinished, *(other for other in attach_pods if other.in_use)]
        return list({other.metadata.uid: other for other in listed}.values())

    def holders() -> list[Holder]:
        if not status_text.attachable(pod):
            return []
        query = {"labelSelector": f"{names.HOLDER}={pod.metadata.uid}"}
        return list(informer.list_all(api, kube.namespaced(namespace, "pods"), Holder, query))

    with futures.ThreadPoolExecutor() as pool:
        coming_nodes = pool.submit(allowed, "list nodes", nodes)
        coming_pods = pool.submit(allowed, "list pods in all namespaces", pods)
        coming_holders = pool.submit(allowed, f"list pods in {namespace}", holders)
        found.policies = allowed(f"read the ConfigMaps of {gpuslice_namespace} and get namespaces", policies)
        found.nodes, found.pods = coming_nodes.result(), coming_pods.result()
        found.holders = coming_holders.result()
    if found.pods and extender.is_waiting(pod):
        right = "list poddisruptionbudgets in all namespaces"
        found.budgets = allowed(right, lambda: extender.read_budgets(api))
        found.gang = _gang_details(api, pod, allowed)
    found.missing.sort()
    return found


def _gang_details(
    api: kube.Client, pod: Pod, allowed: Callable[[str, Callable[[], Any]], Any]
) -> extender.GangDetails | None:
    """Without the right to read its PodGroup, the pod is judged alone."""
    if not (gang := gangs.of(pod.metadata)):
        return None
    right = f"get {gang.source.resource}" if gang.source else "list pods"
    found = allowed(f"{right} in {pod.metadata.namespace}", lambda: extender.read_gang_details(api, pod))
    return found or extender.GangDetails(size=gang.size or 1)
