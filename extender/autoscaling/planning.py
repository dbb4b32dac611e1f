"""Works out how many new nodes the waiting pods need, by placing them on nodes that do not exist yet."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from extender.allocator import snapshots
from extender.framework import node_info, pod_requests
from gpuslice.api import attachments, names, node_groups, node_selection, objects, pod_allocations, records

MOST_NODES = 50  # in one round; pods that are left over ask again once these have come
_EXPENDABLE_BELOW = -10  # Cluster Autoscaler adds no node for a pod of lower priority
_ANY_HOST = pod_allocations.HostAmount(10**9, 10**9)  # the autoscaler knows the nodes' CPU, and we do not

Term = dict[str, Any]


class _Status(objects.PodStatus):
    conditions: tuple[objects.Condition, ...] = ()


class Pod(objects.Pod):
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def terms(self) -> list[Term]:
        """Of its required node affinity. A node must match one."""
        return node_selection.required_node_affinity(self.spec).get("nodeSelectorTerms") or [{}]


@dataclasses.dataclass
class NewNode:
    """A node of any of the `groups` would do. The first pod's choice of nodes is that of all its pods."""

    name: str
    groups: list[node_groups.NodeGroup]
    pods: list[Pod]


def could_use_a_node(pod: Pod) -> bool:
    """Whether the scheduler has refused the pod, and it is free to go to a node that does not exist yet."""
    return (
        bool(pod.gpu_containers)
        and any(condition.reason == "Unschedulable" for condition in pod.status.conditions)
        and not (pod.metadata.deletion_timestamp or pod.status.nominated_node_name or attachments.of(pod))
        and pod.spec.priority >= _EXPENDABLE_BELOW
        and not any(term.get("matchFields") for term in pod.terms)
    )


def plan(
    cluster: snapshots.Snapshot, waiting: Iterable[Pod], groups: Sequence[node_groups.NodeGroup]
) -> list[NewNode]:
    """`cluster` is only read for its policies and for what counts against quotas.

    Pods are packed into nodes of the largest group that suits them, so the count is never too high.
    """
    trial, samples, new = cluster.fork([]), cluster.fork([]), list[NewNode]()
    largest_first = sorted(groups, key=lambda group: -group.cards * group.memory_mib)
    for number, group in enumerate(largest_first):
        samples.ledger.replace_node(str(number), _empty_node(group, str(number)), {})
    for pod in sorted(waiting, key=_rank):
        try:
            request = trial.within_quota(trial.resolve(pod))
            request = request._replace(demand=request.demand.for_feasibility())
            fitting = samples.evaluate(request.demand, [str(n) for n in range(len(groups))]).feasible()
            suitable = [group for n in fitting if _may_select(pod, group := largest_first[int(n)])]
            alike = {node.name: node for node in new if node.groups == suitable and _alike(node.pods[0], pod)}
            if alike and (choice := trial.place(request, list(alike))):
                alike[choice.node].pods.append(pod)
            elif suitable and len(new) < MOST_NODES:
                node = NewNode(f"new/{len(new)}", suitable, [pod])
                trial.ledger.replace_node(node.name, _empty_node(suitable[0], node.name), {})
                new += [node] if trial.place(request, [node.name]) else []
        except pod_requests.Unplaceable:
            continue  # its policy or its quota is in the way, on any node
    return new


def _rank(pod: Pod) -> tuple[int, str, str]:
    return -pod.spec.priority, pod.metadata.creation_timestamp or "", pod.key


def _may_select(pod: Pod, group: node_groups.NodeGroup) -> bool:
    """Only the autoscaler knows the group's other labels, and it checks them on the placeholder."""
    return all(group.node_selector.get(key, value) == value for key, value in pod.spec.node_selector.items())


def _alike(one: Pod, other: Pod) -> bool:
    first, second = ((pod.spec.node_selector, pod.terms, pod.spec.tolerations) for pod in (one, other))
    return first == second


def _empty_node(group: node_groups.NodeGroup, name: str) -> node_info.Node:
    also = (records.WATCHED,) if group.level != records.WATCHED else ()
    slices = int(found[1]) if (found := re.search(r"\bMIG ([1-7])g\.", group.model)) else 0
    cards = (
        records.Card(
            f"{names.PREFIX}{name}/{n}",
            group.model,
            group.memory_mib,
            True,
            level=group.level,
            also=also,
            by_variable=not also,
            mig=records.Mig(f"{names.PREFIX}{name}/card-{n * slices // records.MIG_SLICES}", slices)
            if slices
            else None,
        )
        for n in range(group.cards)
    )
    return node_info.Node("", group.node_selector, _ANY_HOST, tuple(cards))
